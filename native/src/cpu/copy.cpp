// Strided copy and fill. A fill is a copy from a source whose strides are all zero.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>

#include "treadle.h"

namespace {

// Work is shared out in pieces of a row of about this size.
constexpr int64_t piece_bytes = 16 << 10;
constexpr double nanoseconds_per_dense_byte = 0.04;
constexpr double nanoseconds_per_strided_element = 0.7;
constexpr double nanoseconds_per_row = 4;

struct Axis {
    int64_t extent, target_stride, source_stride;
};

// A copy with as few axes as possible, the one that is innermost in the target first.
struct Transfer {
    char* target;
    const char* source;
    int64_t element_size;
    int rank;
    Axis axes[4];

    int64_t piece_length() const { return std::max<int64_t>(1, piece_bytes / element_size); }
    int64_t pieces_per_row() const { return (axes[0].extent + piece_length() - 1) / piece_length(); }
    int64_t rows() const { return axes[1].extent * axes[2].extent * axes[3].extent; }
    bool has_dense_rows() const {
        return axes[0].target_stride == element_size &&
               (axes[0].source_stride == element_size || axes[0].source_stride == 0);
    }
};

bool is_empty(const tr_array& array, int rank, size_t element_size) {
    return element_size == 0 || std::count(array.shape, array.shape + rank, 0) > 0;
}

Transfer simplify(const tr_array& target, const tr_array& source, int rank, size_t element_size) {
    const auto size = static_cast<int64_t>(element_size);
    Transfer transfer{static_cast<char*>(target.data), static_cast<const char*>(source.data), size, 0, {}};
    Axis sorted[4];
    int count = 0;
    for (int i = 0; i < rank; ++i) {
        if (target.shape[i] == 1 || target.strides[i] == 0) {  // only the last write to one place matters
            transfer.source += (target.shape[i] - 1) * source.strides[i];
            continue;
        }
        int place = count++;
        for (; place > 0 && std::abs(sorted[place - 1].target_stride) >= std::abs(target.strides[i]); --place) {
            sorted[place] = sorted[place - 1];
        }
        sorted[place] = {target.shape[i], target.strides[i], source.strides[i]};
    }

    std::fill_n(transfer.axes, 4, Axis{1, size, size});
    for (int i = 0; i < count; ++i) {
        Axis* inner = transfer.rank > 0 ? &transfer.axes[transfer.rank - 1] : nullptr;
        if (inner && sorted[i].target_stride == inner->target_stride * inner->extent &&
            sorted[i].source_stride == inner->source_stride * inner->extent) {
            inner->extent *= sorted[i].extent;
        } else {
            transfer.axes[transfer.rank++] = sorted[i];
        }
    }
    return transfer;
}

// True if two elements of the target may share a byte, so that threads would race.
bool target_may_alias_itself(const Transfer& transfer) {
    int64_t span = transfer.element_size;
    for (int i = 0; i < transfer.rank; ++i) {
        const int64_t step = std::abs(transfer.axes[i].target_stride);
        if (step < span) return true;
        span += step * (transfer.axes[i].extent - 1);
    }
    return false;
}

struct Span {
    intptr_t begin, end;
};

Span span_of(const Transfer& transfer, const char* data, int64_t Axis::* stride) {
    const auto origin = reinterpret_cast<intptr_t>(data);
    Span span{origin, origin + transfer.element_size};
    for (const Axis& axis : transfer.axes)
        (axis.*stride < 0 ? span.begin : span.end) += axis.*stride * (axis.extent - 1);
    return span;
}

bool sides_may_overlap(const Transfer& transfer) {
    const Span target = span_of(transfer, transfer.target, &Axis::target_stride);
    const Span source = span_of(transfer, transfer.source, &Axis::source_stride);
    return target.begin < source.end && source.begin < target.end;
}

// Repeats an element by doubling, so that any element size runs at the speed of memcpy.
void fill_dense(char* target, const char* element, int64_t size, int64_t count) {
    const int64_t bytes = size * count;
    if (std::equal(element + 1, element + size, element)) {
        std::memset(target, element[0], bytes);
        return;
    }
    std::memcpy(target, element, size);
    for (int64_t done = size; done < bytes; done *= 2) std::memcpy(target + done, target, std::min(done, bytes - done));
}

// Where `size` is a constant, memcpy becomes one load and one store.
[[gnu::always_inline]] inline void copy_elements(char* target, const char* source, Axis run, int64_t size) {
    for (int64_t i = 0; i < run.extent; ++i) {
        std::memcpy(target + i * run.target_stride, source + i * run.source_stride, size);
    }
}

void copy_run(char* target, const char* source, Axis run, int64_t size) {
    if (run.target_stride == size && run.source_stride == size) {
        std::memcpy(target, source, run.extent * size);
        return;
    }
    if (run.target_stride == size && run.source_stride == 0) return fill_dense(target, source, size, run.extent);
    switch (size) {
        case 1: return copy_elements(target, source, run, 1);
        case 2: return copy_elements(target, source, run, 2);
        case 4: return copy_elements(target, source, run, 4);
        case 8: return copy_elements(target, source, run, 8);
        case 12: return copy_elements(target, source, run, 12);
        case 16: return copy_elements(target, source, run, 16);
        default: return copy_elements(target, source, run, size);
    }
}

// The kernel of a transfer, with one thread for each piece.
int32_t copy_pieces(const tr_grid*, const void* arguments, int64_t begin, int64_t end, tr_worker*) {
    const Transfer& transfer = *static_cast<const Transfer*>(arguments);
    const Axis* axes = transfer.axes;
    const int64_t length = transfer.piece_length(), pieces_per_row = transfer.pieces_per_row();

    int64_t piece = begin % pieces_per_row, row = begin / pieces_per_row;
    int64_t index[4] = {0, row % axes[1].extent, row / axes[1].extent % axes[2].extent,
                        row / axes[1].extent / axes[2].extent};
    while (begin < end) {
        // A dense row is one long memcpy, which lets the C library bypass the cache.
        const int64_t pieces = axes[0].source_stride == 0 ? 1 : std::min(end - begin, pieces_per_row - piece);
        index[0] = piece * length;
        char* target = transfer.target;
        const char* source = transfer.source;
        for (int i = 0; i < 4; ++i) {
            target += index[i] * axes[i].target_stride;
            source += index[i] * axes[i].source_stride;
        }
        const int64_t count = std::min(pieces * length, axes[0].extent - index[0]);
        copy_run(target, source, {count, axes[0].target_stride, axes[0].source_stride}, transfer.element_size);

        begin += pieces;
        piece += pieces;
        if (piece < pieces_per_row) continue;
        piece = 0;
        for (int i = 1; i < 4 && ++index[i] == axes[i].extent; ++i) index[i] = 0;
    }
    return 0;
}

// The two sides must not overlap.
void run(const Transfer& transfer) {
    const int64_t pieces = transfer.rows() * transfer.pieces_per_row();
    const tr_grid grid{{pieces, 1, 1, 1}, 1};
    if (pieces == 1 || target_may_alias_itself(transfer)) {
        copy_pieces(&grid, &transfer, 0, pieces, nullptr);
        return;
    }
    const double per_element = transfer.element_size * nanoseconds_per_dense_byte +
                               (transfer.has_dense_rows() ? 0 : nanoseconds_per_strided_element);
    const double per_piece = nanoseconds_per_row + per_element * transfer.axes[0].extent / transfer.pieces_per_row();
    const tr_variant variant{nullptr, copy_pieces, 1, 0, per_piece, 0, 0, nullptr};
    const tr_launch launch{grid, &transfer, &variant, nullptr};
    tr_run(&launch, nullptr);
}

tr_status copy_through_temporary(const tr_array& target, const tr_array& source, int rank, size_t element_size) {
    tr_array temporary = target;
    int64_t bytes = element_size;
    for (int i = rank - 1; i >= 0; --i) {
        temporary.strides[i] = bytes;
        if (__builtin_mul_overflow(bytes, target.shape[i], &bytes)) return TR_OUT_OF_MEMORY;
    }
    temporary.data = tr_allocate(bytes, false);
    if (!temporary.data) return TR_OUT_OF_MEMORY;
    run(simplify(temporary, source, rank, element_size));
    run(simplify(target, temporary, rank, element_size));
    tr_free(temporary.data);
    return TR_OK;
}

}  // namespace

tr_status tr_copy(const tr_array* target, const tr_array* source, int32_t rank, size_t element_size) {
    if (is_empty(*target, rank, element_size)) return TR_OK;
    // A copy gives a handle its new record while launches may be running, and Arm would let it pass earlier stores.
    std::atomic_thread_fence(std::memory_order_release);
    const Transfer transfer = simplify(*target, *source, rank, element_size);
    const Axis& row = transfer.axes[0];
    if (!sides_may_overlap(transfer)) {
        run(transfer);
    } else if (transfer.rank <= 1 && row.target_stride == transfer.element_size &&
               row.source_stride == row.target_stride) {
        std::memmove(transfer.target, transfer.source, row.extent * element_size);
    } else {
        return copy_through_temporary(*target, *source, rank, element_size);
    }
    return TR_OK;
}

void tr_copy_pieces(void* whole, const uint64_t* pieces, size_t count, int32_t gathers) {
    constexpr uint64_t short_piece = 64 << 10;  // bytes, for which one thread is enough
    char* next = static_cast<char*>(whole);
    for (size_t k = 0; k < count; ++k) {
        char* piece = reinterpret_cast<char*>(pieces[2 * k]);
        const uint64_t bytes = pieces[2 * k + 1];
        char *to = gathers ? next : piece, *from = gathers ? piece : next;
        if (bytes <= short_piece) {
            std::memcpy(to, from, bytes);
        } else {
            const tr_array target{to, nullptr, {static_cast<int64_t>(bytes)}, {1}, 1, 1};
            const tr_array source{from, nullptr, {static_cast<int64_t>(bytes)}, {1}, 1, 1};
            run(simplify(target, source, 1, 1));
        }
        next += bytes;
    }
}

void tr_fill(const tr_array* target, int32_t rank, const void* element, size_t element_size) {
    if (is_empty(*target, rank, element_size)) return;
    tr_array source{};
    source.data = const_cast<void*>(element);
    run(simplify(*target, source, rank, element_size));
}
