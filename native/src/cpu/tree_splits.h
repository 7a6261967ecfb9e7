// Ways to cut a run of boxes in two, for the tree builder.
#pragma once

#include <cstdint>
#include <limits>
#include <utility>

#include "treadle.h"

namespace treadle {

using Float4 = float __attribute__((vector_size(16)));
using Int4 = int32_t __attribute__((vector_size(16)));

inline Float4 least(Float4 a, Float4 b) { return a < b ? a : b; }
inline Float4 most(Float4 a, Float4 b) { return a > b ? a : b; }

// The fourth coordinates mean nothing.
struct Box {
    Float4 lower = Float4{} + std::numeric_limits<float>::max(), upper = -lower;

    void grow(const Box& other) { lower = least(lower, other.lower), upper = most(upper, other.upper); }
    Float4 centre() const { return (lower + upper) * 0.5f; }
    float half_area() const {
        const Float4 size = most(upper - lower, Float4{});
        return size[0] * size[1] + size[1] * size[2] + size[2] * size[0];
    }
};

// A box, with its number and group in place of the fourth coordinates.
struct Item {
    Item() {}  // Millions are made at once, and need not be cleared.
    Item(const Box& box, int32_t number, int32_t group) : lower_(Int4(box.lower)), upper_(Int4(box.upper)) {
        lower_[3] = number, upper_[3] = group;
    }

    // The integers would be denormal floats, which are slow.
    Box box() const { return {Float4(lower_ & Int4{-1, -1, -1, 0}), Float4(upper_ & Int4{-1, -1, -1, 0})}; }
    int32_t number() const { return lower_[3]; }
    int32_t group() const { return upper_[3]; }

private:
    Int4 lower_, upper_;
};

// Neighbouring items, in order of their groups.
struct Run {
    Run() = default;
    Run(Item* begin, Item* end);

    int64_t size() const { return end - begin; }
    bool mixes_groups() const { return size() > 0 && begin->group() != end[-1].group(); }
    bool is_leaf() const { return size() <= TR_TREE_WIDTH && !mixes_groups(); }

    Item *begin = nullptr, *end = nullptr;
    Box bounds, centres;
};

// Each may reorder the run's items, and gives two runs that are not empty.
using Halves = std::pair<Run, Run>;
Halves split_by_area(const Run& run);
Halves split_at_median(const Run& run);

}  // namespace treadle
