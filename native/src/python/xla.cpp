// The handlers through which XLA replays recipes. They enter Python only to print, or to put a failure into words.
#include <algorithm>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "python/array.h"
#include "python/install.h"
#include "python/recipe.h"
#include "python/xla_ffi.h"

namespace treadle {
namespace {

// Compiled programs name recipes by a key, since an address would mean nothing to the process that loads them next.
class Registry {
public:
    struct Entry {
        RecipeObject* object;  // borrowed
        std::atomic<int> users{0};
    };

    static Registry& get() {
        static Registry& registry = *new Registry;  // XLA's threads may outlive static objects
        return registry;
    }

    bool add(int64_t key, RecipeObject* object) {
        const std::lock_guard lock{mutex_};
        const auto [place, is_new] = entries_.try_emplace(key);
        if (is_new) place->second.object = object;
        return is_new;
    }

    // False while the recipe is being replayed.
    bool remove(int64_t key) {
        const std::lock_guard lock{mutex_};
        const auto found = entries_.find(key);
        if (found != entries_.end() && found->second.users > 0) return false;
        return entries_.erase(key), true;
    }

    auto use(int64_t key) {
        const auto release = [](Entry* entry) { --entry->users; };
        const std::lock_guard lock{mutex_};
        const auto found = entries_.find(key);
        if (found != entries_.end()) ++found->second.users;
        return std::unique_ptr<Entry, decltype(release)>{found == entries_.end() ? nullptr : &found->second, release};
    }

private:
    std::mutex mutex_;
    std::unordered_map<int64_t, Entry> entries_;
};

xla::Error* error_of(const xla::CallFrame& frame, xla::ErrorCode code, const char* message) {
    xla::ErrorArguments arguments{{sizeof arguments, nullptr}, message, code};
    return frame.api->create_error(&arguments);
}

// The exception that is set, as Python would print its last line. It is cleared.
std::string take_message() {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    const Owned<> owned[] = {Owned<>(type), Owned<>(value), Owned<>(traceback)};
    const Owned<> name(PyType_GetName(reinterpret_cast<PyTypeObject*>(type)));
    const Owned<> text(name ? PyUnicode_FromFormat("%U: %S", name.get(), value) : nullptr);
    const Owned<> bytes(text ? PyUnicode_AsEncodedString(text.get(), "utf-8", "replace") : nullptr);
    PyErr_Clear();
    return bytes ? PyBytes_AsString(bytes.get()) : "an op failed";
}

xla::Error* error_of(const xla::CallFrame& frame, tr_status status, PythonHost& host) {
    std::string message = "an op failed while Python was exiting";
    host.with_gil([&] { return host.finish(status), message = take_message(), true; });
    return error_of(frame, status == TR_OUT_OF_MEMORY ? xla::resource_exhausted : xla::internal, message.c_str());
}

int64_t bytes_of(const xla::Buffer& buffer) {
    constexpr int64_t widths[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 0, 0, 0, 2};
    int64_t bytes = buffer.dtype >= 0 && buffer.dtype <= xla::bf16 ? widths[buffer.dtype] : 0;
    for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
    return bytes;
}

// The scratch buffer is left out if it would be empty.
bool read_buffers(const xla::CallFrame& frame, const std::vector<int64_t>& sizes, char** buffers) {
    if (static_cast<size_t>(frame.arguments.size + frame.results.size) != sizes.size() - (sizes.back() == 0)) {
        return false;
    }
    size_t count = 0;
    for (const xla::Buffers* given : {&frame.arguments, &frame.results}) {
        for (int64_t i = 0; i < given->size; ++i, ++count) {
            if (bytes_of(*given->items[i]) != sizes[count]) return false;
            buffers[count] = static_cast<char*>(given->items[i]->data);
        }
    }
    return true;
}

// The recipe's own memory, such as a mesh's, is also used by work on our default stream.
tr_status replay_in_order(Recipe& recipe, char* const* buffers, tr_stream* stream, PythonHost& host) {
    if (!recipe.uses_own_memory) return recipe.replay(buffers, nullptr, stream, host);
    const int32_t device = tr_stream_device(stream);
    tr_stream* ours;
    tr_status status = tr_stream_default(device, &ours);
    if (status != TR_OK) return status;
    status = tr_order_handles(device, tr_stream_handle(stream), tr_stream_handle(ours));
    if (status == TR_OK) status = recipe.replay(buffers, nullptr, stream, host);
    if (status == TR_OK) status = tr_order_handles(device, tr_stream_handle(ours), tr_stream_handle(stream));
    tr_stream_release(ours);
    return status;
}

xla::Error* replay_on_device(const xla::CallFrame& frame, RecipeObject& object, char* const* buffers) {
    xla::StreamArguments theirs{{sizeof theirs, nullptr}, frame.context, nullptr};
    xla::OrdinalArguments device{{sizeof device, nullptr}, frame.context, 0};
    if (xla::Error* error = frame.api->get_stream(&theirs)) return error;
    if (xla::Error* error = frame.api->get_ordinal(&device)) return error;
    if (object.recipe->is_bound && object.recipe->device != device.ordinal) {
        return error_of(frame, xla::invalid_argument,
                        "the Treadle op holds arrays or objects of another device; pass them as tensors, or as IDs");
    }

    PythonHost host{object};
    tr_stream* stream;
    tr_status status = tr_stream_wrap(device.ordinal, theirs.stream, nullptr, &stream);
    if (status != TR_OK) return error_of(frame, status, host);
    status = replay_in_order(*object.recipe, buffers, stream, host);
    // Nothing waits for the device, so an op raises the faults of those before it. A watched one waits for its own.
    if (status == TR_OK && (object.recipe->is_watched || tr_device_has_reports(device.ordinal))) {
        const auto deliver = [&] {
            return succeeded(PyObject_CallMethod(&object.ob_base, "deliver", "iK", device.ordinal,
                                                 reinterpret_cast<unsigned long long>(theirs.stream)));
        };
        if (!host.with_gil(deliver)) status = TR_FAULTED;
    }
    tr_stream_release(stream);
    return status == TR_OK ? nullptr : error_of(frame, status, host);
}

// Reporting the runtime's own version keeps us loadable for as long as these layouts are known to hold.
void describe_handler(const xla::CallFrame& frame, xla::Metadata& metadata) {
    const int minor = frame.api ? frame.api->api_version.minor : xla::oldest_minor_version;
    metadata.api_version = {{sizeof(xla::Version), nullptr},
                            xla::major_version,
                            std::clamp(minor, xla::oldest_minor_version, xla::newest_minor_version)};
    metadata.traits = 0;
}

const int64_t* key_of(const xla::Attributes& attributes) {
    if (attributes.size != 1 || attributes.types[0] != xla::Scalar::attribute_type) return nullptr;
    const auto* scalar = static_cast<const xla::Scalar*>(attributes.items[0]);
    return scalar->dtype == xla::s64 ? static_cast<const int64_t*>(scalar->value) : nullptr;
}

template <bool is_cuda>
xla::Error* handle(xla::CallFrame* call) try {
    const xla::CallFrame& frame = *call;
    if (xla::Extension* extension = frame.header.extension_start;
        extension && extension->type == xla::MetadataExtension::type) {
        return describe_handler(frame, *reinterpret_cast<xla::MetadataExtension*>(extension)->metadata), nullptr;
    }
    if (frame.stage != xla::execute_stage) return nullptr;

    const int64_t* key = key_of(frame.attributes);
    if (!key) return error_of(frame, xla::invalid_argument, "Treadle's handler takes one attribute, an int64 key");
    const auto entry = Registry::get().use(*key);
    if (!entry) {
        return error_of(frame, xla::not_found,
                        "this program uses a Treadle op that this process has not compiled; lower it here first");
    }
    Recipe& recipe = *entry->object->recipe;
    char* few[32] = {};
    std::vector<char*> many(recipe.sizes.size() > std::size(few) ? recipe.sizes.size() : 0);
    char** buffers = many.empty() ? few : many.data();
    if (!read_buffers(frame, recipe.sizes, buffers)) {
        return error_of(frame, xla::invalid_argument, "the buffers are not those that the Treadle op was compiled for");
    }
    if (is_cuda != (recipe.device != TR_CPU)) {
        return error_of(frame, xla::invalid_argument, "the Treadle op was compiled for another kind of device");
    }
    if (is_cuda) return replay_on_device(frame, *entry->object, buffers);
    PythonHost host{*entry->object};
    const tr_status status = recipe.replay(buffers, nullptr, nullptr, host);
    return status == TR_OK ? nullptr : error_of(frame, status, host);
} catch (const std::bad_alloc&) {
    return error_of(*call, xla::resource_exhausted, "out of host memory");
}

PyObject* xla_handler(PyObject*, PyObject* is_cuda) {
    return PyCapsule_New(reinterpret_cast<void*>(is_cuda == Py_True ? handle<true> : handle<false>), nullptr, nullptr);
}

PyObject* register_recipe(PyObject*, PyObject* arguments) try {
    long long key;
    PyObject* object;
    RecipeObject* recipe = PyArg_ParseTuple(arguments, "LO", &key, &object) ? as_recipe(object) : nullptr;
    return recipe ? PyBool_FromLong(Registry::get().add(key, recipe)) : nullptr;
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
}

PyObject* unregister_recipe(PyObject*, PyObject* arguments) {
    long long key;
    return PyArg_ParseTuple(arguments, "L", &key) ? PyBool_FromLong(Registry::get().remove(key)) : nullptr;
}

PyMethodDef functions[] = {
    {"xla_handler", xla_handler, METH_O, "xla_handler(is_cuda, /)\n--\n\nA capsule of the handler."},
    {"register_recipe", register_recipe, METH_VARARGS,
     "register_recipe(key, recipe, /)\n--\n\nBorrow the recipe, and return True, unless the key is taken."},
    {"unregister_recipe", unregister_recipe, METH_VARARGS,
     "unregister_recipe(key, /)\n--\n\nGive the recipe back, and return True, unless it is running."},
    {},
};

}  // namespace

bool install_xla(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace treadle
