// Turns Python's tensors into a table. Every pointer is read and checked anew for each plan.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "bind/rows.h"
#include "bind/tensor_view.h"
#include "catalog.h"

namespace pp {

// Neighbouring entries that one launch takes.
struct Span {
  int format;
  bool coded;
  int64_t first, count, chunks;
};

// The place in Formats, or nothing if no kernel fits.
inline std::optional<int> format_of(Dtype weight, Dtype grad) {
  std::optional<int> found;
  for_each(Formats{}, [&](int index, auto format) {
    if (decltype(format)::Weight::dtype == weight && decltype(format)::Grad::dtype == grad) found = index;
  });
  return found;
}

class Plan {
 public:
  std::vector<int32_t> rejected;  // rows that the kernels leave alone; they keep an empty entry
  std::vector<Span> spans;
  nb::list weights, grads;  // by row, kept alive while the kernels run without the GIL
  int64_t values = 0;
  int rule = -1;

  // For pass one alone. None counts as empty.
  Plan(const Viewer& viewer, nb::list given) : grads(given) {
    reserve(grads.size());
    for (nb::handle grad : grads) {
      Entry& e = add(0);
      if (!grad.is_none()) conclude(e, read_grad(e, viewer.plain(grad)));
    }
    arrange();
  }

  Plan(const Viewer& viewer, int rule, size_t settings, nb::list groups, nb::dict state, nb::str master_name) : rule(rule) {
    std::vector<bool> group_fits;
    for (nb::handle group : groups) group_fits.push_back(read_group(viewer, group, settings));
    const std::vector<Row> rows = rows_of(groups, state);
    reserve(rows.size());
    for (const Row& row : rows) {
      if (&rows.back() - &row >= 2) (&row)[2].prefetch();
      weights.append(row.weight);
      grads.append(row.grad);
      Entry& e = add(row.group);
      const Outcome format = read_row(viewer, e, row, [&] { return nb::getattr(row.weight, master_name, nb::handle()); });
      conclude(e, group_fits[row.group] ? format : std::nullopt);
    }
    arrange();
  }

  // For the conversion between float32 values and a half weight. With a counter, the weight is rounded at random.
  Plan(const Viewer& viewer, nb::handle values, nb::handle weight, nb::handle master, std::optional<uint32_t> counter) {
    const Row row{0, nb::borrow(weight), nb::borrow(values), {}, {}, {}, counter.value_or(0), counter.has_value()};
    Entry& e = add(0);
    const Outcome format = read_row(viewer, e, row, [&] { return master.is_none() ? nb::object() : nb::borrow(master); });
    conclude(e, format == format_of(Dtype::f16, Dtype::f32) || format == format_of(Dtype::bf16, Dtype::f32) ? format : std::nullopt);
    arrange();
  }

  int64_t size() const { return int64_t(entries_.size()); }
  bool has_float16_grad() const {
    const auto has = [](const Span& span) { return span.format == format_of(Dtype::f16, Dtype::f16); };
    return std::any_of(spans.begin(), spans.end(), has);
  }
  int32_t group_of(int32_t row) const { return readings_.at(row).group; }

  // The kernels work in one block of their device's memory: first the table, then room for what they work out.
  size_t table_bytes() const { return bytes_of(groups_) + bytes_of(entries_); }
  size_t block_bytes() const { return table_bytes() + size() * sizeof(Workspace) + (size() + chunks_) * sizeof(Sums); }

  void copy_table(void* to) const {
    Group* groups = static_cast<Group*>(to);
    std::copy(entries_.begin(), entries_.end(), reinterpret_cast<Entry*>(std::copy(groups_.begin(), groups_.end(), groups)));
  }

  // Over all entries.
  Job job(char* block, Control control) const {
    const auto workspaces = reinterpret_cast<Workspace*>(block + table_bytes());
    const auto per_row = reinterpret_cast<Sums*>(workspaces + size());
    return {reinterpret_cast<Group*>(block), reinterpret_cast<Entry*>(block + bytes_of(groups_)),
            workspaces, nullptr, per_row, per_row + size(), 0, size(), control};
  }

 private:
  using Outcome = std::optional<int>;  // of format_of
  struct Reading {
    int32_t group;
    Outcome format;
  };
  struct Range {
    uintptr_t begin, end;
    int32_t row;
  };

  template <class T>
  static size_t bytes_of(const std::vector<T>& items) {
    return items.size() * sizeof(T);
  }

  void reserve(size_t rows) {
    entries_.reserve(rows);
    readings_.reserve(rows);
    written_.reserve(2 * rows);
  }

  Entry& add(int32_t group) {
    Entry& e = entries_.emplace_back();
    e.row = int32_t(readings_.size());
    e.group = group;
    readings_.push_back({group, 0});
    return e;
  }

  void conclude(const Entry& e, Outcome format) { readings_[e.row].format = format; }

  void may_write(const Entry& e, const View& view) {
    const auto begin = reinterpret_cast<uintptr_t>(view.data());
    if (view.size) written_.push_back({begin, begin + view.bytes_spanned(), e.row});
  }

  bool read_group(const Viewer& viewer, nb::handle fields, size_t count) {
    Group& group = groups_.emplace_back();
    const auto settings = nb::cast<nb::tuple>(fields[kSettingsTuple]);
    if (settings.size() != count) throw nb::value_error("the rule's settings differ between Python and C++");
    // Flags are among them, so each must be converted. Read as a float object, False is not zero from Python 3.12 on.
    for (size_t i = 0; i < count; ++i) group.settings[i] = nb::cast<double>(settings[i]);
    const nb::object lr = fields[kLr];
    if (nb::isinstance<nb::float_>(lr)) {
      group.lr = nb::cast<double>(lr);
      return true;
    }
    return read_beside(viewer, group.lr_on_device, lr, Dtype::f32, nullptr);
  }

  Outcome read_grad(Entry& e, const View& grad) {
    may_write(e, grad);
    e.grad = grad.data();
    e.size = grad.size;
    return grad.dense() ? format_of(grad.type, grad.type) : std::nullopt;
  }

  // A tensor that is laid out like the weight or, without one, a scalar. No object gives a null pointer.
  template <class T>
  static bool read_beside(const Viewer& viewer, T*& pointer, nb::handle object, Dtype type, const View* weight) {
    if (!object) return true;
    const View view = viewer.plain_or_local(object);
    if (view.type != type || !(weight ? view.laid_out_like(*weight) : view.size == 1)) return false;
    pointer = reinterpret_cast<T*>(view.data());
    return true;
  }

  template <class Find>
  Outcome read_row(const Viewer& viewer, Entry& e, const Row& row, Find find_master) {
    const View weight = viewer.plain_or_local(row.weight), grad = viewer.plain_or_local(row.grad);
    may_write(e, weight);
    const Outcome format = read_grad(e, grad) ? format_of(weight.type, grad.type) : std::nullopt;
    if (!format || !grad.laid_out_like(weight) || viewer.is_negated(row.grad)) return std::nullopt;
    e.weight = weight.data();
    const nb::object master = weight.type == Dtype::f32 ? nb::object() : find_master();
    bool fits = read_beside(viewer, e.master, master, weight.type == Dtype::bf16 ? Dtype::i16 : Dtype::f32, &weight) &&
                read_beside(viewer, e.step, row.step_and_state[0], Dtype::f32, nullptr);
    uintptr_t bits = uintptr_t(e.weight) | uintptr_t(e.grad) | uintptr_t(e.master);
    for (int slot = 0; slot < kStates; ++slot) {
      fits = fits && read_beside(viewer, e.state[slot], row.step_and_state[1 + slot], Dtype::f32, &weight);
      bits |= uintptr_t(e.state[slot]);
    }
    fits = fits && read_beside(viewer, e.scalar, row.scalar, Dtype::f32, nullptr) && read_codes(viewer, e, row.codes);
    e.aligned = bits % 16 == 0;
    e.seed = row.seed;
    e.stochastic = row.stochastic;
    return fits ? format : std::nullopt;
  }

  bool read_codes(const Viewer& viewer, Entry& e, nb::handle object) const {
    if (!object) return true;
    int64_t record = 0;
    with_item(Rules{}, rule, [&](auto found) {
      using Rule = decltype(found);
      if constexpr (Rule::coded_moments > 0) record = sizeof(RecordOf<Rule>);
    });
    const View view = viewer.plain(object);
    const bool fits = view.type == Dtype::u8 && view.dense() && uintptr_t(view.data()) % 8 == 0;
    if (!fits || !record || view.size != (e.size + kBlock - 1) / kBlock * record) return false;
    e.codes = reinterpret_cast<uint8_t*>(view.data());
    return true;
  }

  // Tensors over the same memory must be written one after the other, which torch does.
  void reject_overlaps() {
    std::sort(written_.begin(), written_.end(), [](const Range& a, const Range& b) { return a.begin < b.begin; });
    uintptr_t reach = 0;
    for (size_t k = 0; k < written_.size(); ++k) {
      const Range& range = written_[k];
      if (range.begin < reach || (k + 1 < written_.size() && written_[k + 1].begin < range.end))
        readings_[range.row].format.reset();
      reach = std::max(reach, range.end);
    }
  }

  // Empties the rejected entries, sorts all by format, and numbers their chunks.
  void arrange() {
    reject_overlaps();
    for (Entry& e : entries_) {
      if (readings_[e.row].format) continue;
      rejected.push_back(e.row);
      e.size = 0;
      e.step = e.scalar = nullptr;
      e.codes = nullptr;
    }
    const auto format = [&](const Entry& e) { return std::pair(readings_[e.row].format.value_or(0), e.codes != nullptr); };
    const auto earlier = [&](const Entry& a, const Entry& b) { return format(a) < format(b); };
    if (!std::is_sorted(entries_.begin(), entries_.end(), earlier)) std::stable_sort(entries_.begin(), entries_.end(), earlier);
    for (Entry& e : entries_) {
      if (spans.empty() || format(e) != format((&e)[-1]))
        spans.push_back({format(e).first, format(e).second, &e - entries_.data(), 0, 0});
      const int64_t chunks = (e.size + kChunk - 1) / kChunk;
      e.first_chunk = chunks_;
      chunks_ += chunks;
      values += e.size;
      spans.back().count += 1;
      spans.back().chunks += chunks;
    }
  }

  std::vector<Group> groups_;
  std::vector<Entry> entries_;
  std::vector<Reading> readings_;  // by row
  std::vector<Range> written_;
  int64_t chunks_ = 0;
};

}  // namespace pp
