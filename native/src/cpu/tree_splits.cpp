#include "cpu/tree_splits.h"

#include <mutex>

#include "cpu/parallel.h"

namespace treadle {
namespace {

constexpr int max_bins = 32;
constexpr int64_t items_per_chunk = 1 << 13;

// A leaf takes as long to test when it is full as when it has one item.
int64_t leaves_for(int64_t items) { return (items + TR_TREE_WIDTH - 1) / TR_TREE_WIDTH; }

// Equal slices of a run's centres, along each axis.
struct Slices {
    explicit Slices(const Run& run)
        : count(static_cast<int>(std::min<int64_t>(max_bins, 6 + run.size() / 8))), origin(run.centres.lower) {
        const Float4 size = run.centres.upper - origin;
        scale = size > 1e-30f ? count * 0.9999f / size : Float4{};
    }

    Int4 of(const Box& box) const {
        // The clamp holds even if the compiler rounds this centre differently from the run's.
        return __builtin_convertvector(least((box.centre() - origin) * scale, Float4{} + (count - 1.0f)), Int4);
    }

    const int count;
    const Float4 origin;
    Float4 scale;
};

struct Bin {
    void add(const Bin& other) { bounds.grow(other.bounds), size += other.size; }
    float cost() const { return bounds.half_area() * leaves_for(size); }

    Box bounds;
    int64_t size = 0;
};

// Most runs are short, so only the bins in use are cleared.
union Bins {
    explicit Bins(int count) { std::fill_n(&at[0][0], 3 * count, Bin{}); }

    Bin at[max_bins][3];
};

void fill(Bins& bins, const Slices& slices, const Item* begin, const Item* end) {
    for (const Item* item = begin; item != end; ++item) {
        const Box box = item->box();
        const Int4 slice = slices.of(box);
        for (int axis = 0; axis < 3; ++axis) bins.at[slice[axis]][axis].add({box, 1});
    }
}

void fill_in_parallel(Bins& bins, const Slices& slices, const Run& run) {
    if (run.size() <= items_per_chunk) return fill(bins, slices, run.begin, run.end);
    std::mutex mutex;
    parallel_for(run.size(), items_per_chunk, [&](int64_t begin, int64_t end) {
        Bins part{slices.count};
        fill(part, slices, run.begin + begin, run.begin + end);
        std::lock_guard lock{mutex};
        for (int k = 0; k < slices.count; ++k) {
            for (int axis = 0; axis < 3; ++axis) bins.at[k][axis].add(part.at[k][axis]);
        }
    });
}

// The items in slices below `slice` go left.
struct Cut {
    float cost = std::numeric_limits<float>::infinity();
    int axis = 0, slice = 0;
};

Cut cheapest_cut(const Bins& bins, int count, int64_t items) {
    Cut best;
    for (int axis = 0; axis < 3; ++axis) {
        float right_costs[max_bins];
        Bin left, right;
        for (int k = count - 1; k > 0; --k) right.add(bins.at[k][axis]), right_costs[k] = right.cost();
        for (int k = 1; k < count; ++k) {
            left.add(bins.at[k - 1][axis]);
            const float cost = left.cost() + right_costs[k];
            if (cost < best.cost && left.size > 0 && left.size < items) best = {cost, axis, k};
        }
    }
    return best;
}

Halves halves(const Run& run, Item* middle) { return {{run.begin, middle}, {middle, run.end}}; }

}  // namespace

Run::Run(Item* begin, Item* end) : begin(begin), end(end) {
    Box all, middles;
    for (const Item* item = begin; item != end; ++item) {
        const Box box = item->box();
        all.grow(box);
        middles.grow({box.centre(), box.centre()});
    }
    bounds = all, centres = middles;
}

Halves split_by_area(const Run& run) {
    const Slices slices{run};
    Bins bins{slices.count};
    fill_in_parallel(bins, slices, run);
    const Cut cut = cheapest_cut(bins, slices.count, run.size());
    Item* middle = run.begin;
    for (Item* item = run.begin; item != run.end; ++item) {  // Always swapping is cheaper than guessing wrong.
        const bool goes_left = slices.of(item->box())[cut.axis] < cut.slice;
        std::swap(*item, *middle);
        middle += goes_left;
    }
    // No cut is found if the centres coincide, or the areas overflow.
    return middle == run.begin || middle == run.end ? split_at_median(run) : halves(run, middle);
}

Halves split_at_median(const Run& run) {
    const Float4 size = run.centres.upper - run.centres.lower;
    const int axis = size[0] >= size[1] && size[0] >= size[2] ? 0 : size[1] >= size[2] ? 1 : 2;
    Item* middle = run.begin + leaves_for(run.size()) / 2 * TR_TREE_WIDTH;
    std::nth_element(run.begin, middle, run.end, [axis](const Item& a, const Item& b) {
        return a.box().centre()[axis] < b.box().centre()[axis];
    });
    return halves(run, middle);
}

}  // namespace treadle
