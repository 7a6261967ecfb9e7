// Element types, and the translation between arrays of elements and tensors of scalars.
#include <algorithm>
#include <unordered_map>

#include "python/array.h"

namespace treadle {
namespace {

bool is_integer(dlpack::DataType type) { return type.code == dlpack::signed_int || type.code == dlpack::unsigned_int; }

// Integers of one width alias each other, since some frameworks can do little with unsigned ones.
bool can_alias(dlpack::DataType stored, dlpack::DataType wanted) {
    if (stored.bits != wanted.bits) return false;
    return stored.code == wanted.code || (is_integer(wanted) && (is_integer(stored) || stored.code == dlpack::boolean));
}

const ElementType* element_type_of_scalar(dlpack::DataType scalar) {
    static std::unordered_map<int, const ElementType*> known;
    const ElementType*& element = known[scalar.code << 8 | scalar.bits];
    if (!element) {
        const Owned<> dtype(PyObject_CallFunction(array_services.dtype_of_scalar, "ii", scalar.code, scalar.bits));
        if (dtype) element = element_type(dtype.get());
    }
    return element;
}

bool refuse_scalars(dlpack::DataType scalar, const ElementType* element) {
    if (const ElementType* stored = element_type_of_scalar(scalar)) {
        PyErr_Format(PyExc_TypeError, "%U data cannot be viewed as %U%s", stored->name, element->name,
                     element->is_handle ? ", which needs int64 or uint64 storage" : "; convert it first");
    }
    return false;
}

bool refuse_trailing_axes(const ScalarLayout& layout, const ElementType* element, bool shape_fits) {
    const Owned<> shape(tuple_of(layout.shape, layout.rank)), strides(tuple_of(layout.strides, layout.rank));
    const Owned<> wanted(tuple_of(element->shape, element->rank));
    if (!shape || !strides || !wanted) return false;
    if (shape_fits) {
        PyErr_Format(PyExc_ValueError,
                     "data of shape %R and byte strides %R cannot be viewed as %U, whose components must be contiguous",
                     shape.get(), strides.get(), element->name);
    } else {
        PyErr_Format(PyExc_ValueError, "data of shape %R cannot be viewed as %U: its shape must end in %R", shape.get(),
                     element->name, wanted.get());
    }
    return false;
}

}  // namespace

const ElementType* element_type(PyObject* dtype) {
    static std::unordered_map<PyObject*, const ElementType*> known;
    if (const auto found = known.find(dtype); found != known.end()) return found->second;

    const Owned<> fields(PyObject_CallFunctionObjArgs(array_services.describe_dtype, dtype, nullptr));
    ElementType element{};
    int is_handle = 0;
    long long size, alignment, rows, columns;
    if (!fields ||
        !PyArg_ParseTuple(fields.get(), "OULL(bb)i(LL)p", &element.dtype, &element.name, &size, &alignment,
                          &element.scalar.code, &element.scalar.bits, &element.rank, &rows, &columns, &is_handle)) {
        return nullptr;
    }
    // One record for each dtype, however it was spelled, so that callers can compare pointers.
    const ElementType*& record = known[element.dtype];
    if (!record) {
        element.size = size;
        element.alignment = alignment;
        element.scalar.lanes = 1;
        element.shape[0] = rows;
        element.shape[1] = columns;
        element.is_handle = is_handle;
        Py_INCREF(element.dtype);
        Py_INCREF(element.name);
        record = new ElementType(element);
    }
    if (PyType_Check(dtype) && known.emplace(dtype, record).second) Py_INCREF(dtype);
    return record;
}

bool ScalarLayout::is_empty() const { return std::count(shape, shape + rank, 0) > 0; }

bool ScalarLayout::is_dense_from(int first) const {
    if (is_empty()) return true;
    int64_t expected = scalar.bits / 8;
    for (int axis = rank - 1; axis >= first; --axis) {
        if (shape[axis] > 1 && strides[axis] != expected) return false;
        expected *= shape[axis];
    }
    return true;
}

void ScalarLayout::set_dense_strides() {
    int64_t stride = scalar.bits / 8;
    for (int axis = rank - 1; axis >= 0; --axis) {
        strides[axis] = stride;
        stride *= std::max<int64_t>(shape[axis], 1);
    }
}

bool unfold(const Array* array, ScalarLayout* layout) {
    const ElementType* element = array->element;
    if (element->is_struct()) {
        PyErr_Format(PyExc_TypeError,
                     "an array of struct %U is not a tensor of scalars; `numpy()` gives a structured view",
                     element->name);
        return false;
    }
    layout->data = static_cast<char*>(array->descriptor.data);
    layout->scalar = element->scalar;
    layout->rank = array->rank + element->rank;
    layout->writable = array->descriptor.writable;
    layout->place = array->place;
    std::copy_n(element->shape, element->rank, std::copy_n(array->descriptor.shape, array->rank, layout->shape));
    layout->set_dense_strides();
    std::copy_n(array->descriptor.strides, array->rank, layout->strides);
    return true;
}

bool fold(const ScalarLayout& layout, const ElementType* element, Array* array) {
    if (!element && !(element = element_type_of_scalar(layout.scalar))) return false;
    if (!can_alias(layout.scalar, element->scalar)) return refuse_scalars(layout.scalar, element);

    const int rank = layout.rank - element->rank;
    const bool shape_fits =
        rank >= 0 && std::equal(element->shape, element->shape + element->rank, layout.shape + rank);
    if (!shape_fits || !layout.is_dense_from(rank)) return refuse_trailing_axes(layout, element, shape_fits);
    if (rank > max_rank) {
        PyErr_Format(PyExc_ValueError,
                     "an array has at most %d dimensions, not %d; a vector or matrix dtype takes up more", max_rank,
                     rank);
        return false;
    }
    if (!layout.data && !layout.is_empty()) {
        PyErr_SetString(PyExc_BufferError, "the tensor has a shape but no memory, as fake and lazily zero tensors do");
        return false;
    }

    array->element = element;
    array->rank = rank;
    array->place = layout.place;
    array->descriptor.data = layout.data;
    array->descriptor.writable = layout.writable;
    std::copy_n(layout.shape, rank, array->descriptor.shape);
    std::copy_n(layout.strides, rank, array->descriptor.strides);
    if (rank == 0 && element->rank > 0) {  // as in Warp, a lone vector or matrix is an array of one
        array->rank = 1;
        array->descriptor.shape[0] = 1;
        array->descriptor.strides[0] = element->size;
    }
    return check_alignment(array);
}

bool check_alignment(const Array* array) {
    const tr_array& descriptor = array->descriptor;
    auto bits = reinterpret_cast<intptr_t>(descriptor.data);
    for (int axis = 0; axis < array->rank; ++axis) {
        if (descriptor.shape[axis] == 0) return true;
        if (descriptor.shape[axis] > 1) bits |= descriptor.strides[axis];
    }
    if ((bits & (array->element->alignment - 1)) == 0) return true;
    PyErr_Format(PyExc_ValueError,
                 "the data is misaligned: the address and strides of %U must be multiples of %lld bytes",
                 array->element->name, static_cast<long long>(array->element->alignment));
    return false;
}

}  // namespace treadle
