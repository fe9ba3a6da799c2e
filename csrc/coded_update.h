// One stage of a rule whose moments are in 8 bits, a block per chunk.
//
// It goes through the chunk in tiles that stay in the cache, or in shared memory. The rule gets decoded moments, and
// its results go into the tile, until each record's scales are known. `team.phase(f)` calls f(worker) on each worker,
// and waits for all of them.
#pragma once

#include "codes.h"
#include "kernels.h"

namespace pp {
namespace {

// What a rule sees.
template <class L, class Format, int Moments>
struct CodedValues : Values<L, Format> {
  using F = typename L::F;

  F moments[2];
  float *new_moments[2], *new_weight;

  PP_INLINE bool has_state(int slot) const { return slot < Moments; }
  PP_INLINE F state(int slot) const { return moments[slot & 1]; }
  PP_INLINE void set_state(int slot, F x) const { L::store(new_moments[slot & 1], x); }
  PP_INLINE void set_weight(F x) const { L::store(new_weight, x); }
};

template <class Rule, int Stage, class Format>
struct CodedUpdate {
  using Inner = Update<Rule, Stage, Format>;
  using Record = RecordOf<Rule>;
  static constexpr bool sums = Inner::sums, both = Rule::coded_moments == 2;
  static constexpr int narrowest = Inner::narrowest;

  template <int Size>
  struct alignas(64) Tile {
    float spare[Size];  // the new weights, and once they are stored, the random bits that the moments share with them
    float first[Size], second[both ? Size : 1];  // the short one comes last, so that all are aligned
  };

  // The two sweeps over a tile, which are faster apart. Indices count from the chunk's start.
  template <int Size, bool Rounds>
  struct Sweep {
    const Inner& op;
    const Record* records;
    Tile<Size>& tile;

    template <class L>
    PP_INLINE void at(uint32_t i, Running<L>& running) const {
      const Values<L, Format> stored{op.e, op.prepared.treatment, i, running};
      const uint32_t place = i % Size;
      if constexpr (Rounds) {
        const auto bits = noise<L>(op.e.seed + i);
        if constexpr (Stage + 1 == Rule::stages)
          stored.set_weight(L::cached(tile.spare + place), [&]() PP_INLINE_LAMBDA { return bits; });
        L::store(tile.spare + place, bit_cast<typename L::F>(bits));
      } else {
        CodedValues<L, Format, Rule::coded_moments> values{
            stored, {}, {tile.first + place, tile.second + both * place}, tile.spare + place};
        records[i / kBlock].template decode<L>(values.moments[0], values.moments[1], i % kBlock);
        Rule::template apply<Stage>(op.prepared.coefficients, values);
      }
    }
  };

  // Each worker adds to its own place in `own`.
  template <class L, class Team, int Size>
  static PP_INLINE void run(const Job& job, int64_t block, Team team, Tile<Size>& tile, Sums* own) {
    const int64_t chunk = chunk_of(job, block);
    Inner op = Inner::of(job, chunk);
    if (op.prepared.treatment.skip) return;
    Record* records = reinterpret_cast<Record*>(op.e.codes) + begin_of(op.e, chunk) / kBlock;
    op.e = part_of<Format>(op.e, begin_of(op.e, chunk), kChunk);
    const int32_t size = int32_t(op.e.size);
    PP_ROLLED
    for (int32_t begin = 0; begin < size; begin += Size) {
      const int32_t count = size - begin < Size ? size - begin : Size, blocks = (count + kBlock - 1) / kBlock;
      team.phase([&](Worker worker) PP_INLINE_LAMBDA {
        [[maybe_unused]] const Sums found =
            sweep_chunk<L>(Sweep<Size, false>{op, records, tile}, begin, begin + count, op.e.aligned, worker);
        if constexpr (sums) own[worker.index] = merge(own[worker.index], found);
        sweep_chunk<L>(Sweep<Size, true>{op, records, tile}, begin, begin + count, op.e.aligned, worker);
        PP_ROLLED
        for (int32_t i = count + worker.index; i < blocks * kBlock; i += worker.count)  // the rest of the last block
          tile.first[i] = (both ? tile.second : tile.first)[i] = tile.spare[i] = 0;
      });
      if constexpr (Stage == 0) encode<L>(records + begin / kBlock, blocks, team, tile);  // later ones only read
    }
  }

  template <class L, class Team, int Size>
  static PP_INLINE void encode(Record* records, int32_t blocks, Team team, const Tile<Size>& tile) {
    team.phase([&](Worker worker) PP_INLINE_LAMBDA {
      PP_ROLLED
      for (int32_t b = worker.index; b < blocks; b += worker.count)
        records[b].template fit<L>(tile.first + b * kBlock, tile.second + both * b * kBlock, worker.index);
    });
    team.phase([&](Worker worker) PP_INLINE_LAMBDA {
      constexpr int packs = kBlock / L::width;
      const int sharers = worker.count < packs ? 1 : packs;  // of a block
      PP_ROLLED
      for (int32_t b = worker.index / sharers; b < blocks; b += worker.count / sharers) {
        PP_UNROLLED_ON_HOST
        for (int i = worker.index % sharers * L::width; i < kBlock; i += sharers * L::width)
          records[b].template encode<L>(tile.first + b * kBlock, tile.second + both * b * kBlock, i,
                                        bit_cast<typename L::U>(L::cached(tile.spare + b * kBlock + i)));
      }
    });
  }
  static PP_INLINE Sums* out(const Job& job, int64_t block) { return Inner::out(job, block); }
};

}  // namespace
}  // namespace pp
