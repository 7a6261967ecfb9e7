// The first moments of a mesh's tree, as geometry/trees/winding.py defines them. Later ones come from its kernels.
#include <cmath>

#include "cpu/parallel.h"

namespace treadle {
namespace {

constexpr int width = TR_TREE_WIDTH;
constexpr int64_t leaves_per_chunk = 1 << 9;

using Triangles = float[3][3][width];  // by corner, axis and slot

struct Moments {
    float area[width], centroid[3][width], normal[3][width], squares[3][width], products[3][width];
};

void measure(const Triangles& corners, int slot, Moments& moments) {
    const auto edge = [&](int to, int axis) { return corners[to][axis % 3][slot] - corners[0][axis % 3][slot]; };
    float normal[3];
    for (int axis = 0; axis < 3; ++axis) {
        normal[axis] = 0.5f * (edge(1, axis + 1) * edge(2, axis + 2) - edge(1, axis + 2) * edge(2, axis + 1));
    }
    const float area = std::sqrt(normal[0] * normal[0] + normal[1] * normal[1] + normal[2] * normal[2]);
    if (!(area > 0)) return;  // An empty slot has NaN.
    moments.area[slot] = area;
    for (int axis = 0; axis < 3; ++axis) {
        moments.centroid[axis][slot] = (corners[0][axis][slot] + corners[1][axis][slot] + corners[2][axis][slot]) / 3;
        moments.normal[axis][slot] = normal[axis];
    }
}

void join(const Moments& child, int slot, Moments& moments) {
    float area = 0, centroid[3] = {};
    for (const float part : child.area) area += part;
    if (area == 0) return;
    moments.area[slot] = area;
    for (int axis = 0; axis < 3; ++axis) {
        for (int k = 0; k < width; ++k) centroid[axis] += child.area[k] / area * child.centroid[axis][k];
        moments.centroid[axis][slot] = centroid[axis];
    }
    for (int axis = 0; axis < 3; ++axis) {
        const int next = (axis + 1) % 3;
        for (int k = 0; k < width; ++k) {
            const auto moment = [&](int i, int j) { return (child.centroid[i][k] - centroid[i]) * child.normal[j][k]; };
            moments.normal[axis][slot] += child.normal[axis][k];
            moments.squares[axis][slot] += child.squares[axis][k] + moment(axis, axis);
            moments.products[axis][slot] += child.products[axis][k] + (moment(axis, next) + moment(next, axis));
        }
    }
}

}  // namespace
}  // namespace treadle

void tr_tree_measure(const int32_t* links, int32_t inner_count, int32_t node_count, const float* triangles,
                     float* moments) {
    using namespace treadle;
    const auto all = reinterpret_cast<Moments*>(moments);
    parallel_for(node_count - inner_count, leaves_per_chunk, [&](int64_t first, int64_t last) {
        for (int64_t leaf = first; leaf < last; ++leaf) {
            Moments& own = all[inner_count + leaf] = {};
            for (int slot = 0; slot < width; ++slot) {
                measure(reinterpret_cast<const Triangles*>(triangles)[leaf], slot, own);
            }
        }
    });
    for (int64_t node = inner_count; node-- > 0;) {  // Children are numbered after their parents.
        all[node] = {};
        for (int slot = 0; slot < width; ++slot) {
            if (const int32_t child = links[node * width + slot]; child >= 0) join(all[child], slot, all[node]);
        }
    }
}
