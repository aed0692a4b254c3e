/* The entry points of tvm-ffi. Its functions are looked for in the process, so that building needs none of its files. */

enum { ANY_NONE, ANY_INT, ANY_BOOL, ANY_FLOAT, ANY_POINTER, ANY_DLTENSOR = 7, ANY_RAW_STR, ANY_SMALL_STR = 11 };
enum { ANY_OBJECT = 64, ANY_STR, ANY_SHAPE = 69, ANY_TENSOR, ANY_ARRAY, ANY_MAP, ANY_LIST = 75, ANY_DICT };
enum { ANY_BIG_INT = 78, OBJECT_HEADER_BYTES = 24 };

typedef struct {
    int32_t type, padding;
    union {
        int64_t integer;
        double real;
        const char* pointer;
        char text[8];
    } as;
} Any;

/* What a string, a shape, an array and a list begin with. */
typedef struct {
    const void* data;
    int64_t size;
} Cell;

/* A weak reference finds a tvm-ffi that the host is linked to. `find_in_tvm_ffi` finds one that it has opened. */
__attribute__((weak)) void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message);
__attribute__((weak)) int TVMFFIFunctionGetGlobal(const Cell* name, void** function);
__attribute__((weak)) int TVMFFIFunctionCall(const void* function, const Any* arguments, int32_t count, Any* result);
__attribute__((weak)) int TVMFFIObjectDecRef(const void* object);
__attribute__((weak)) void* TVMFFIEnvGetStream(int32_t device_type, int32_t device);

static void* find_in_tvm_ffi(const char* name) {
    static void* known;
    void* library = __atomic_load_n(&known, __ATOMIC_ACQUIRE);
    if (!library) library = dlopen(TVM_FFI_LIBRARY, RTLD_NOW | RTLD_NOLOAD);
    __atomic_store_n(&known, library, __ATOMIC_RELEASE);
    return dlsym(library ? library : RTLD_DEFAULT, name);
}

#define TVM_FFI(name) (name ? name : (__typeof__(&name))find_in_tvm_ffi(#name))

static const char* contents(const Any* object) { return object->as.pointer + OBJECT_HEADER_BYTES; }

static Any any_integer(int64_t integer) {
    const Any any = {ANY_INT, 0, {integer}};
    return any;
}

static const char* text_of(const Any* any) {
    if (any->type == ANY_STR) return (const char*)((const Cell*)contents(any))->data;
    return any->type == ANY_SMALL_STR ? any->as.text : any->type == ANY_RAW_STR ? any->as.pointer : NULL;
}

/* -1 for what is no sequence. */
static int64_t length_of(const Any* any) {
    const bool is_sequence = any->type == ANY_SHAPE || any->type == ANY_ARRAY || any->type == ANY_LIST;
    return is_sequence ? ((const Cell*)contents(any))->size : -1;
}

static Any item_of(const Any* sequence, int64_t at) {
    const void* data = ((const Cell*)contents(sequence))->data;
    return sequence->type == ANY_SHAPE ? any_integer(((const int64_t*)data)[at]) : ((const Any*)data)[at];
}

static bool is_tensor(const Any* any) { return any->type == ANY_TENSOR || any->type == ANY_DLTENSOR; }
static bool is_dict(const Any* any) { return any->type == ANY_MAP || any->type == ANY_DICT; }

static const char* describe(const Any* any) {
    if (any->type == ANY_INT) return phrase("the integer %lld", (long long)any->as.integer);
    if (any->type == ANY_FLOAT) return phrase("a float (%g)", any->as.real);
    if (text_of(any)) return phrase("the string \"%.40s\"", text_of(any));
    if (length_of(any) >= 0) return phrase("a sequence of %lld items", (long long)length_of(any));
    if (any->type == ANY_BIG_INT) return "an integer beyond int64";
    if (any->type == ANY_NONE) return "None";
    return any->type == ANY_BOOL ? "a bool" : is_tensor(any) ? "a tensor" : is_dict(any) ? "a dict" : "another object";
}

/* It leaves the message to the caller. */
static TreadleStatus store_number(DLDataType type, const Any* any, void* place) {
    const bool is_float = type.code == kDLFloat || type.code == kDLBfloat, is_big = any->type == ANY_BIG_INT;
    const bool is_word = type.code == kDLUInt && type.bits == 64;
    int64_t integer = any->as.integer;
    double real = any->type == ANY_FLOAT ? any->as.real : (double)integer;
    Scalar scalar;
    if (any->type != ANY_INT && any->type != ANY_BOOL && !is_big && !(any->type == ANY_FLOAT && is_float) &&
        !(any->type == ANY_POINTER && is_word))
        return TREADLE_TYPE_ERROR;
    if (is_big) { /* A count, and then words in two's complement, the lowest first. */
        const int64_t *words = (const int64_t*)contents(any) + 1, count = words[-1];
        if (!is_float && !(is_word && count == 2 && !words[1])) return TREADLE_VALUE_ERROR;
        integer = words[0];
        real = (double)words[count - 1];
        for (int64_t k = count - 2; k >= 0; --k) real = ldexp(real, 64) + (double)(uint64_t)words[k];
    } else if (!is_float && any->type != ANY_POINTER) {
        const int64_t beyond = integer >> (type.code == kDLBool ? 1 : type.bits - (type.code == kDLInt || is_word));
        if (beyond != 0 && !(beyond == -1 && type.code == kDLInt)) return TREADLE_VALUE_ERROR;
    }
    if (is_float && type.bits == 16) scalar.i16 = (int16_t)to_half(real, type.code == kDLFloat ? 10 : 7);
    else if (is_float && type.bits == 32) scalar.f32 = (float)real;
    else if (is_float) scalar.f64 = real;
    else scalar.i64 = integer; /* Every target is little-endian. */
    memcpy(place, &scalar, type.bits / 8);
    return TREADLE_OK;
}

/* A number, or a sequence of `count` of them, or for a matrix a sequence of its rows. */
static TreadleStatus store_value(const Kernel* kernel, const Parameter* parameter, const Any* any, int ndim, char* place) {
    if (!ndim) {
        const TreadleStatus status = store_number(parameter->scalar, any, place);
        REQUIRE_OF_ARGUMENT(!status, status, "it %s %s", parameter->inner_ndim ? "holds" : "is", describe(any));
        return TREADLE_OK;
    }
    const int64_t* shape = parameter->inner_shape + parameter->inner_ndim - ndim;
    const int64_t length = length_of(any), count = ndim == 2 ? shape[0] * shape[1] : shape[0];
    const Any first = length > 0 ? item_of(any, 0) : any_integer(0);
    const bool has_rows = ndim == 2 && length_of(&first) >= 0;
    REQUIRE_OF_ARGUMENT(length == (has_rows ? shape[0] : count), length < 0 ? TREADLE_TYPE_ERROR : TREADLE_VALUE_ERROR,
                        "%s is %s", ndim < parameter->inner_ndim ? "a row" : "it", describe(any));
    for (int64_t k = 0; k < length; ++k) {
        const Any item = item_of(any, k);
        TRY(store_value(kernel, parameter, &item, has_rows, place + k * (count / length) * (parameter->scalar.bits / 8)));
    }
    return TREADLE_OK;
}

static TreadleStatus unpack(const Kernel* kernel, const Parameter* parameter, const Any* any, char* place,
                            const void** value) {
    const bool is_array = parameter->role != VALUE;
    *value = is_array ? NULL : place;
    if (!is_array && !is_tensor(any)) return store_value(kernel, parameter, any, parameter->inner_ndim, place);
    if (any->type == ANY_NONE) return TREADLE_OK;
    REQUIRE_OF_ARGUMENT(is_tensor(any) && any->as.pointer, TREADLE_TYPE_ERROR, "it is %s", describe(any));
    const DLTensor* tensor = (const DLTensor*)(any->type == ANY_TENSOR ? contents(any) : any->as.pointer);
    *value = tensor;
    if (is_array) return TREADLE_OK;
    REQUIRE_OF_ARGUMENT(is_on_host(tensor), TREADLE_VALUE_ERROR, "its device is %s", device_name(tensor));
    int64_t strides[MOST_AXES];
    TRY(check_layout(kernel, parameter, tensor, strides));
    *value = (const char*)tensor->data + tensor->byte_offset;
    return TREADLE_OK;
}

static TreadleStatus unpack_dim(const Kernel* kernel, const Any* any, TreadleDim* dim) {
    const int64_t length = length_of(any);
    REQUIRE_OF_LAUNCH(length >= 1 && length <= MOST_AXES, "dim must have from 1 to 4 integers, but it is %s",
                      describe(any));
    dim->ndim = (int32_t)length;
    for (int axis = 0; axis < length; ++axis) {
        const Any extent = item_of(any, axis);
        if (extent.type != ANY_INT)
            return fail(TREADLE_TYPE_ERROR, "dim must have integers, but it holds %s", describe(&extent));
        dim->extents[axis] = extent.as.integer;
    }
    return TREADLE_OK;
}

/* A field of a configuration, or of a record in one. A table of them ends with one that has no name. */
typedef struct Field {
    const char *name, *allowed;
    DLDataType scalar;
    int count; /* of its numbers */
    size_t offset;
    int flag_offset; /* of its `has_` flag, or -1 */
    bool is_required;
    double usual;
    const char* const* choices;
    const struct Field* fields;
} Field;

static const Field* config_fields(void);

enum { MOST_FIELDS = 32 };

typedef struct {
    int count;
    Any keys[MOST_FIELDS], values[MOST_FIELDS];
} Items;

static bool call_global(const char* name, const Any* argument, Any* result) {
    const Cell key = {name, (int64_t)strlen(name)};
    void* function = NULL;
    if (!TVM_FFI(TVMFFIFunctionGetGlobal) || TVM_FFI(TVMFFIFunctionGetGlobal)(&key, &function) || !function) return false;
    const int status = TVM_FFI(TVMFFIFunctionCall)(function, argument, 1, result);
    TVM_FFI(TVMFFIObjectDecRef)(function);
    return !status;
}

/* Only tvm-ffi knows how a dict is laid out. The items are borrowed from it. */
static TreadleStatus list_items(const Any* dict, Items* items) {
    Any size = any_integer(0), iterator = size;
    bool is_read = call_global(dict->type == ANY_MAP ? "ffi.MapSize" : "ffi.DictSize", dict, &size);
    REQUIRE(size.as.integer <= MOST_FIELDS, "a config cannot have %lld fields", (long long)size.as.integer);
    items->count = (int)size.as.integer;
    is_read = is_read &&
              call_global(dict->type == ANY_MAP ? "ffi.MapForwardIterFunctor" : "ffi.DictForwardIterFunctor", dict, &iterator);
    for (int k = 0; is_read && k < 3 * items->count; ++k) {
        const Any command = any_integer(k % 3); /* the key, the value, and a step */
        Any result = any_integer(0);
        is_read = !TVM_FFI(TVMFFIFunctionCall)(iterator.as.pointer, &command, 1, &result);
        if (result.type >= ANY_OBJECT) TVM_FFI(TVMFFIObjectDecRef)(result.as.pointer);
        if (k % 3 < 2) (k % 3 ? items->values : items->keys)[k / 3] = result;
    }
    if (iterator.type >= ANY_OBJECT) TVM_FFI(TVMFFIObjectDecRef)(iterator.as.pointer);
    return is_read ? TREADLE_OK : fail(TREADLE_RUNTIME_ERROR, "tvm-ffi cannot read the dict of the config");
}

static TreadleStatus store_field(const Field* field, const Any* any, char* place) {
    if (field->choices) {
        if (!text_of(any)) return TREADLE_TYPE_ERROR;
        Any choice = any_integer(0);
        while (field->choices[choice.as.integer] && strcmp(field->choices[choice.as.integer], text_of(any)))
            ++choice.as.integer;
        return field->choices[choice.as.integer] ? store_number(field->scalar, &choice, place) : TREADLE_VALUE_ERROR;
    }
    if (field->count == 1 || length_of(any) < 0) return store_number(field->scalar, any, place);
    if (length_of(any) > field->count) return TREADLE_VALUE_ERROR;
    for (int k = 0; k < length_of(any); ++k) {
        const Any extent = item_of(any, k);
        TRY(store_number(field->scalar, &extent, place + k * field->scalar.bits / 8));
        if (!extent.as.integer) return TREADLE_VALUE_ERROR;
    }
    return TREADLE_OK;
}

static TreadleStatus unpack_record(const char* name, const Field* fields, const Any* dict, char* record) {
    Items items;
    if (!is_dict(dict)) return fail(TREADLE_TYPE_ERROR, "%s must be a dict, but it is %s", name, describe(dict));
    TRY(list_items(dict, &items));
    const Any* given[MOST_FIELDS] = {NULL};
    for (int k = 0; k < items.count; ++k) {
        const char* key = text_of(&items.keys[k]);
        int at = 0;
        while (fields[at].name && !(key && !strcmp(key, fields[at].name))) ++at;
        REQUIRE(fields[at].name, "%s has no field that is named by %s", name, describe(&items.keys[k]));
        if (items.values[k].type != ANY_NONE) given[at] = &items.values[k];
    }
    for (const Field* field = fields; field->name; ++field) {
        const Any* any = given[field - fields];
        char* place = record + field->offset;
        REQUIRE(any || !field->is_required, "%s needs '%s'", name, field->name);
        if (field->flag_offset >= 0) record[field->flag_offset] = any != NULL;
        if (any && field->fields) {
            TRY(unpack_record(field->name, field->fields, any, place));
        } else if (any) {
            const TreadleStatus status = store_field(field, any, place);
            if (status)
                return fail(status, "%s.%s must be %s, but it is %s", name, field->name, field->allowed, describe(any));
        } else if (field->flag_offset < 0) {
            Any usual = any_integer((int64_t)field->usual);
            if (field->scalar.code == kDLFloat) usual.type = ANY_FLOAT, usual.as.real = field->usual;
            store_number(field->scalar, &usual, place);
        }
    }
    return TREADLE_OK;
}

/* A dim, a config or both may follow the arguments. A stray number is not taken for a dim: it would cut the launch. */
static TreadleStatus call_with_any(const Kernel* kernel, const Any* arguments, int32_t count, uint64_t* result) {
    const Any *dim_given = NULL, *config_given = NULL;
    int taken = kernel->count;
    while (taken > count && kernel->parameters[taken - 1].usual) --taken;
    if (kernel->builds && taken < count && (length_of(&arguments[taken]) >= 0 || arguments[taken].type == ANY_NONE))
        dim_given = &arguments[taken++];
    if (kernel->builds && taken < count && (dim_given || is_dict(&arguments[taken]))) config_given = &arguments[taken++];
    if (count != taken)
        return fail(TREADLE_TYPE_ERROR, "kernel '%s' takes %d arguments, but got %d%s", kernel->name, kernel->count,
                    count, kernel->builds ? "; only a dim, as a tuple, and a config may follow them" : "");
    char storage[TREADLE_MOST_ARGUMENT_BYTES];
    const void* values[TREADLE_MOST_PARAMETERS + 1] = {NULL};
    for (int k = 0; k < kernel->count; ++k) {
        const Parameter* parameter = &kernel->parameters[k];
        if (k < count) TRY(unpack(kernel, parameter, &arguments[k], storage + parameter->offset, &values[k]));
        else if (parameter->role == VALUE) values[k] = parameter->usual;
    }
    if (!kernel->builds) return call_function(kernel, values, NULL, result);
    const bool has_dim = dim_given && dim_given->type != ANY_NONE;
    const bool has_config = config_given && config_given->type != ANY_NONE;
    TreadleDim dim = {0, {0}};
    TreadleLaunchConfig config;
    memset(&config, 0, sizeof config);
    if (has_dim) TRY(unpack_dim(kernel, dim_given, &dim));
    if (has_config) TRY(unpack_record("LaunchConfig", config_fields(), config_given, (char*)&config));
    return launch_kernel(kernel, values, has_dim ? &dim : NULL, has_config ? &config : NULL);
}

static int32_t call_from_tvm_ffi(const Kernel* kernel, const Any* arguments, int32_t count, Any* result) {
    static const char* const kinds[] = {"", "TypeError", "ValueError", "IndexError", "RuntimeError"};
    uint64_t id = 0;
    const TreadleStatus status = call_with_any(kernel, arguments, count, &id);
    if (!status && kernel->has_result) *result = any_integer((int64_t)id);
    if (!status) return 0;
    if (TVM_FFI(TVMFFIErrorSetRaisedFromCStr)) TVM_FFI(TVMFFIErrorSetRaisedFromCStr)(kinds[status], last_error);
    return -1;
}
