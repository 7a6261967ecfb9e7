// Builds the shape of a wide bounding volume hierarchy, from the root down. Its boxes are fitted afterwards.
#include <array>
#include <cmath>
#include <memory>
#include <vector>

#include "core/error.h"
#include "cpu/parallel.h"
#include "cpu/tree_splits.h"

namespace treadle {
namespace {

constexpr int width = TR_TREE_WIDTH;
// Above this level, each one divides the number of groups by the width, or follows the surface area heuristic.
// From here on, each divides the number of leaves by the width, so 10 more are enough for 2^31 items.
constexpr int first_median_level = TR_TREE_DEPTH - 11;
constexpr int64_t items_per_chunk = 1 << 12;

// The tree's shape needs no exact boxes, only finite ones, whatever the input holds.
Box tamed(const Box& box) {
    const Float4 limit = Float4{} + 1e30f;
    return {least(most(box.lower, -limit), limit), least(most(box.upper, -limit), limit)};
}

Float4 point_at(const float* points, int64_t k) { return Float4{points[3 * k], points[3 * k + 1], points[3 * k + 2]}; }

Box box_of(const tr_tree_input& input, int64_t number) {
    if (!input.corners) return {point_at(input.lowers, number), point_at(input.uppers, number)};
    Box box;
    for (int64_t k = 3 * number; k < 3 * number + 3; ++k) {
        box.grow({point_at(input.lowers, input.corners[k]), point_at(input.uppers, input.corners[k])});
    }
    return box;
}

struct Children {
    std::array<Run, width> runs;
    int count = 0;
};

}  // namespace
}  // namespace treadle

using namespace treadle;

struct tr_tree {
    explicit tr_tree(const tr_tree_input& input) : items_(new Item[input.count]), by_median_(input.by_median) {
        Item *begin = items_.get(), *end = begin + input.count;
        parallel_for(input.count, items_per_chunk, [&](int64_t first, int64_t last) {
            for (auto k = static_cast<int32_t>(first); k < last; ++k) {
                begin[k] = {tamed(box_of(input, k)), k, input.groups ? input.groups[k] : 0};
            }
        });
        if (input.groups) {
            std::stable_sort(begin, end, [](const Item& a, const Item& b) { return a.group() < b.group(); });
            for (Item* item = begin + 1; item < end; ++item) {
                if (item->group() != item[-1].group()) group_starts_.push_back(item);
            }
        }
        adopt({begin, end}, -1, 0);
    }

    int32_t grow() {
        const std::vector<Run> level = std::exchange(unsplit_, {});
        const auto count = static_cast<int64_t>(level.size());
        int64_t items = 1;
        for (const Run& run : level) items += run.size();

        std::vector<Children> children(count);
        parallel_for(count, 1 + count * items_per_chunk / items, [&](int64_t first, int64_t last) {
            for (int64_t k = first; k < last; ++k) children[k] = divide(level[k]);
        });
        const auto first = static_cast<int32_t>(links_.size() / width);
        links_.resize(links_.size() + count * width, -1);
        for (int32_t k = 0; k < count; ++k) {
            for (int slot = 0; slot < children[k].count; ++slot) adopt(children[k].runs[slot], first + k, slot);
        }
        ++depth_;
        return static_cast<int32_t>(count);
    }

    int32_t leaf_count() const { return static_cast<int32_t>(leaves_.size()); }

    void write(int32_t* links, int32_t* parents, int32_t* group_roots) {
        std::copy(links_.begin(), links_.end(), links);
        std::copy(parents_.begin(), parents_.end(), parents);
        // Leaves that are close in space become close in memory.
        std::sort(leaves_.begin(), leaves_.end(), [](const Leaf& a, const Leaf& b) { return a.begin < b.begin; });
        auto node = static_cast<int64_t>(parents_.size());
        for (const Leaf& leaf : leaves_) {
            if (leaf.parent >= 0) links[int64_t{leaf.parent} * width + leaf.slot] = static_cast<int32_t>(node);
            parents[node] = leaf.parent;
            for (int k = 0; k < width; ++k) links[node * width + k] = k < leaf.size ? leaf.begin[k].number() : -1;
            ++node;
        }
        std::sort(group_places_.begin(), group_places_.end());
        for (const auto& [group, place] : group_places_) *group_roots++ = links[place];
    }

private:
    struct Leaf {
        const Item* begin;
        int32_t parent;
        int16_t slot, size;
    };

    // Inner nodes are numbered as they are found, which is level by level.
    void adopt(const Run& run, int32_t parent, int slot) {
        const int64_t place = int64_t{parent} * width + slot;
        if (parent >= 0 && mixes_groups_[parent] && !run.mixes_groups()) {
            group_places_.emplace_back(run.begin->group(), place);
        }
        if (run.is_leaf()) {
            return leaves_.push_back({run.begin, parent, static_cast<int16_t>(slot), static_cast<int16_t>(run.size())});
        }
        if (parent >= 0) links_[place] = static_cast<int32_t>(parents_.size());
        parents_.push_back(parent);
        mixes_groups_.push_back(run.mixes_groups());
        unsplit_.push_back(run);
    }

    Children divide(const Run& whole) const {
        const bool by_group = whole.mixes_groups(), by_median = by_median_ || depth_ >= first_median_level;
        // A group must stay whole until it has a node of its own.
        const auto urgency = [&](const Run& run) -> double {
            if (by_group) return run.mixes_groups() ? group_count(run) : -1;
            return run.is_leaf() ? -1 : by_median ? run.size() : std::fmax(run.bounds.half_area(), 0);
        };
        Children children{{whole}, 1};
        while (children.count < width) {
            Run& run = *std::max_element(&children.runs[0], &children.runs[children.count],
                                         [&](const Run& a, const Run& b) { return urgency(a) < urgency(b); });
            if (urgency(run) < 0) break;
            const auto split_items = by_median ? split_at_median : split_by_area;
            const Halves halves = by_group ? split_by_group(run) : split_items(run);
            run = halves.first;
            children.runs[children.count++] = halves.second;
        }
        return children;
    }

    auto starts_within(const Run& run) const {
        return std::pair{std::upper_bound(group_starts_.begin(), group_starts_.end(), run.begin),
                         std::lower_bound(group_starts_.begin(), group_starts_.end(), run.end)};
    }

    int64_t group_count(const Run& run) const {
        const auto [first, last] = starts_within(run);
        return last - first + 1;
    }

    Halves split_by_group(const Run& run) const {
        const auto [first, last] = starts_within(run);
        Item* middle = first[(last - first) / 2];
        return {{run.begin, middle}, {middle, run.end}};
    }

    const std::unique_ptr<Item[]> items_;
    const bool by_median_;
    int depth_ = 0;
    std::vector<Item*> group_starts_;  // of all groups but the first
    std::vector<Run> unsplit_;
    std::vector<Leaf> leaves_;
    std::vector<std::pair<int32_t, int64_t>> group_places_;  // each group, and where in `links_` its root is
    // Of the inner nodes:
    std::vector<int32_t> links_, parents_;
    std::vector<bool> mixes_groups_;
};

tr_status tr_tree_begin(const tr_tree_input* input, tr_tree** tree) {
    return guarded([&] { *tree = new tr_tree{*input}; });
}

tr_status tr_tree_grow(tr_tree* tree, int32_t* added, int32_t* leaves) {
    return guarded([&] { *added = tree->grow(), *leaves = tree->leaf_count(); });
}

void tr_tree_write(tr_tree* tree, int32_t* links, int32_t* parents, int32_t* group_roots) {
    tree->write(links, parents, group_roots);
}

void tr_tree_release(tr_tree* tree) { delete tree; }
