// One stage of a rule whose moments are in 8 bits, a block per chunk.
//
// It goes through the chunk in tiles that stay in the cache, or in shared memory. A tile's moments are decoded,
// updated by the rule as float32 ones would be, and encoded again. `team.phase(f)` calls f(worker) on each worker,
// and waits for all of them.
#pragma once

#include "codes.h"
#include "kernels.h"

namespace pp {
namespace {

template <class Rule, int Stage, class Format>
struct CodedUpdate {
  using Inner = Update<Rule, Stage, Format>;
  using Record = RecordOf<Rule>;
  static constexpr bool sums = Inner::sums;
  static constexpr int narrowest = Inner::narrowest;

  template <int Size>
  struct alignas(64) Tile {
    float first[Size], second[Rule::coded_moments == 2 ? Size : 1];
  };

  // Each worker adds to its own place in `own`.
  template <class L, class Team, int Size>
  static PP_INLINE void run(const Job& job, int64_t block, Team team, Tile<Size>& tile, Sums* own) {
    constexpr bool both = Rule::coded_moments == 2;
    const int64_t chunk = chunk_of(job, block);
    Inner op = Inner::of(job, chunk);
    if (op.prepared.treatment.skip) return;
    Record* records = reinterpret_cast<Record*>(op.e.codes) + begin_of(op.e, chunk) / kBlock;
    const Entry all = part_of<Format>(op.e, begin_of(op.e, chunk), kChunk);
    PP_ROLLED
    for (int32_t begin = 0; begin < all.size; begin += Size, records += Size / kBlock) {
      op.e = part_of<Format>(all, begin, Size);
      op.e.state[0] = tile.first, op.e.state[1] = both ? tile.second : nullptr, op.e.state[2] = nullptr;
      const int32_t size = int32_t(op.e.size), blocks = (size + kBlock - 1) / kBlock;
      // Calls work(record, first, second, place in the block, the block's place in the tile) for each pack.
      const auto each_pack = [&](auto work) PP_INLINE_LAMBDA {
        team.phase([&](Worker worker) PP_INLINE_LAMBDA {
          constexpr int packs = kBlock / L::width;
          const int sharers = worker.count < packs ? 1 : packs;  // of a block
          PP_ROLLED
          for (int32_t b = worker.index / sharers; b < blocks; b += worker.count / sharers)
            for (int pack = worker.index % sharers; pack < packs; pack += sharers)
              work(records[b], tile.first + b * kBlock, tile.second + both * b * kBlock, pack * L::width, b * kBlock);
        });
      };
      each_pack([](const Record& record, float* m, float* v, int i, int) PP_INLINE_LAMBDA { record.template decode<L>(m, v, i); });
      team.phase([&](Worker worker) PP_INLINE_LAMBDA {
        [[maybe_unused]] const Sums found = sweep_chunk<L>(op, size, op.e.aligned, worker);
        if constexpr (sums) own[worker.index] = merge(own[worker.index], found);
      });
      if constexpr (Stage == 0) {  // the later ones only read the moments
        team.phase([&](Worker worker) PP_INLINE_LAMBDA {
          PP_ROLLED
          for (int32_t b = worker.index; b < blocks; b += worker.count)
            records[b].template fit<L>(tile.first + b * kBlock, tile.second + both * b * kBlock, worker.index);
        });
        each_pack([&](Record& record, float* m, float* v, int i, int start) PP_INLINE_LAMBDA {
          record.template encode<L>(m, v, i, noise<L>(op.e.seed + start + i));
        });
      }
    }
  }
  static PP_INLINE Sums* out(const Job& job, int64_t block) { return Inner::out(job, block); }
};

}  // namespace
}  // namespace pp
