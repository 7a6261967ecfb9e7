// The first boxes of a tree, laid out as in geometry/trees/tree.py. Later ones come from the kernels in fitting.py.
#include <algorithm>
#include <limits>

#include "cpu/parallel.h"

namespace treadle {
namespace {

constexpr int width = TR_TREE_WIDTH;
constexpr int64_t leaves_per_chunk = 1 << 9;
constexpr float infinity = std::numeric_limits<float>::infinity();

struct Boxes {
    void clear() {
        std::fill_n(&lower[0][0], 3 * width, infinity);
        std::fill_n(&upper[0][0], 3 * width, -infinity);
    }

    void grow(int axis, int slot, float low, float high) {
        lower[axis][slot] = std::min(lower[axis][slot], low);
        upper[axis][slot] = std::max(upper[axis][slot], high);
    }

    float lower[3][width], upper[3][width];
};

using Triangles = float[3][3][width];  // by corner, axis and slot

void fit_boxes(const tr_tree_input& input, const int32_t* items, Boxes& boxes) {
    for (int slot = 0; slot < width && items[slot] >= 0; ++slot) {
        const int64_t at = 3 * int64_t{items[slot]};
        for (int axis = 0; axis < 3; ++axis) boxes.grow(axis, slot, input.lowers[at + axis], input.uppers[at + axis]);
    }
}

void fit_triangles(const tr_tree_input& input, const int32_t* faces, Boxes& boxes, Triangles& triangles) {
    std::fill_n(&triangles[0][0][0], 9 * width, std::numeric_limits<float>::quiet_NaN());
    for (int slot = 0; slot < width && faces[slot] >= 0; ++slot) {
        for (int corner = 0; corner < 3; ++corner) {
            const float* point = input.lowers + 3 * int64_t{input.corners[3 * int64_t{faces[slot]} + corner]};
            for (int axis = 0; axis < 3; ++axis) {
                triangles[corner][axis][slot] = point[axis];
                boxes.grow(axis, slot, point[axis], point[axis]);
            }
        }
    }
}

void join(const Boxes* all, const int32_t* children, Boxes& boxes) {
    for (int slot = 0; slot < width && children[slot] >= 0; ++slot) {
        const Boxes& child = all[children[slot]];
        for (int axis = 0; axis < 3; ++axis) {
            for (int k = 0; k < width; ++k) boxes.grow(axis, slot, child.lower[axis][k], child.upper[axis][k]);
        }
    }
}

}  // namespace
}  // namespace treadle

void tr_tree_fit(const tr_tree_input* input, const int32_t* links, int32_t inner_count, int32_t node_count,
                 float* boxes, float* triangles) {
    using namespace treadle;
    const auto all = reinterpret_cast<Boxes*>(boxes);
    parallel_for(node_count - inner_count, leaves_per_chunk, [&](int64_t first, int64_t last) {
        for (int64_t leaf = first; leaf < last; ++leaf) {
            const int64_t node = inner_count + leaf;
            all[node].clear();
            if (triangles) {
                fit_triangles(*input, links + node * width, all[node], reinterpret_cast<Triangles*>(triangles)[leaf]);
            } else {
                fit_boxes(*input, links + node * width, all[node]);
            }
        }
    });
    for (int64_t node = inner_count; node-- > 0;) {  // Children are numbered after their parents.
        all[node].clear();
        join(all, links + node * width, all[node]);
    }
}
