/* Checks the arguments of a call and packs them, the same way for both devices. */

enum { INDICES_OFFSET = 64, INDEXED_SHAPE_OFFSET = 96 }; /* in the descriptor of an indexed array */

static size_t element_bytes(const Parameter* parameter) {
    size_t size = parameter->scalar.bits / 8;
    for (int axis = 0; axis < parameter->inner_ndim; ++axis) size *= parameter->inner_shape[axis];
    return size;
}

/* The bits of the nearest float16 or bfloat16. */
static uint16_t to_half(double value, int fraction_bits) {
    const int top = 0x7fff >> fraction_bits, bias = top / 2, sign = signbit(value) ? 0x8000 : 0;
    if (isnan(value)) return 0x7fff;
    if (fabs(value) >= ldexp(1, bias + 1)) return (uint16_t)(sign | top << fraction_bits);
    const int exponent = fabs(value) < ldexp(1, 1 - bias) ? 1 - bias : ilogb(value);
    const int significand = (int)nearbyint(ldexp(fabs(value), fraction_bits - exponent));
    return (uint16_t)(sign | (((exponent + bias - 1) << fraction_bits) + significand));
}

static const char* dtype_name(DLDataType dtype) {
    static const char* const kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
    if (dtype.code > kDLBool) return phrase("a special type of %d bits", dtype.bits);
    if (dtype.lanes != 1) return phrase("a vector of %d lanes", dtype.lanes);
    return dtype.code == kDLBool ? "bool" : phrase("%s%d", kinds[dtype.code], dtype.bits);
}

static bool is_on_host(const DLTensor* tensor) {
    return tensor->device.device_type == kDLCPU || tensor->device.device_type == kDLCUDAHost;
}

static bool is_on_cuda(const DLTensor* tensor) {
    return tensor->device.device_type == kDLCUDA || tensor->device.device_type == kDLCUDAManaged;
}

static const char* device_name(const DLTensor* tensor) {
    if (is_on_cuda(tensor)) return phrase("cuda:%d", tensor->device.device_id);
    return is_on_host(tensor) ? "the CPU" : "of another kind";
}

/* Gives the strides of the array's own axes, in bytes. */
static TreadleStatus check_layout(const Kernel* kernel, const Parameter* parameter, const DLTensor* tensor,
                                  int64_t* strides) {
    const DLDataType dtype = tensor->dtype, wanted = parameter->scalar;
    REQUIRE_OF_ARGUMENT(dtype.code == wanted.code && dtype.bits == wanted.bits && dtype.lanes == 1, TREADLE_TYPE_ERROR,
                        "its dtype is %s", dtype_name(dtype));
    REQUIRE_OF_ARGUMENT(tensor->ndim == parameter->ndim + parameter->inner_ndim && (tensor->shape || !tensor->ndim),
                        TREADLE_VALUE_ERROR, "its rank is %d", tensor->ndim);
    bool is_empty = false; /* Then its strides mean nothing. */
    for (int axis = 0; axis < tensor->ndim; ++axis) is_empty |= !tensor->shape[axis];
    uint64_t dense = 1;
    for (int axis = tensor->ndim - 1; axis >= 0; --axis) {
        const int64_t extent = tensor->shape[axis];
        const uint64_t stride = tensor->strides && extent > 1 && !is_empty ? (uint64_t)tensor->strides[axis] : dense;
        const int inner = axis - parameter->ndim;
        REQUIRE_OF_ARGUMENT(inner < 0 ? extent >= 0 && extent <= INT32_MAX : extent == parameter->inner_shape[inner],
                            TREADLE_VALUE_ERROR, "its shape has %lld on axis %d", (long long)extent, axis);
        REQUIRE_OF_ARGUMENT(inner < 0 || stride == dense, TREADLE_VALUE_ERROR,
                            "its strides leave gaps within an element, on axis %d", axis);
        if (inner < 0) strides[axis] = (int64_t)(stride * (wanted.bits / 8));
        dense *= extent;
    }
    REQUIRE_OF_ARGUMENT(tensor->data || !dense, TREADLE_VALUE_ERROR, "its data is NULL");
    REQUIRE_OF_ARGUMENT(((uintptr_t)tensor->data + tensor->byte_offset) % (wanted.bits / 8) == 0, TREADLE_VALUE_ERROR,
                        "its data is not aligned");
    return TREADLE_OK;
}

__attribute__((unused)) static View view_of(const Launch* launch, const Parameter* parameter) {
    const View view = {*(const Array*)(launch->arguments + parameter->offset), parameter->ndim,
                       (int64_t)element_bytes(parameter)};
    return view;
}

/* The first tensor chooses the device. */
static TreadleStatus check_device(Launch* launch, const Parameter* parameter, const DLTensor* tensor) {
    const Kernel* kernel = launch->kernel;
    Device* device = launch->device;
    const bool is_cuda = is_on_cuda(tensor) && tensor->device.device_id >= 0;
    const int ordinal = is_cuda ? tensor->device.device_id : 0;
    REQUIRE_OF_ARGUMENT((is_cuda || is_on_host(tensor)) && backend_of(is_cuda), TREADLE_VALUE_ERROR, "its device is %s",
                        device_name(tensor));
    if (!device->backend) device->backend = backend_of(is_cuda), device->ordinal = ordinal;
    REQUIRE_OF_ARGUMENT(device->backend->is_cuda || !is_cuda, TREADLE_VALUE_ERROR,
                        "its device is cuda:%d, and an earlier argument's is the CPU", ordinal);
    REQUIRE_OF_ARGUMENT(device->backend->is_cuda == is_cuda && device->ordinal == ordinal, TREADLE_VALUE_ERROR,
                        "its device is %s, and an earlier argument's is cuda:%d", device_name(tensor), device->ordinal);
    return TREADLE_OK;
}

/* No tensor makes an empty array. */
static TreadleStatus describe_array(Launch* launch, const Parameter* parameter, const DLTensor* tensor, Array* array) {
    memset(array, 0, sizeof *array);
    array->strides[parameter->ndim - 1] = (int64_t)element_bytes(parameter);
    if (!tensor) return TREADLE_OK;
    TRY(check_device(launch, parameter, tensor));
    TRY(check_layout(launch->kernel, parameter, tensor, array->strides));
    array->data = (char*)((uintptr_t)tensor->data + tensor->byte_offset);
    for (int axis = 0; axis < parameter->ndim; ++axis) array->shape[axis] = (int32_t)tensor->shape[axis];
    return TREADLE_OK;
}

static TreadleStatus pack_argument(Launch* launch, const Parameter* parameter, const void* value) {
    const Kernel* kernel = launch->kernel;
    char* place = launch->arguments + parameter->offset;
    if (parameter->role == VALUE) {
        REQUIRE_OF_ARGUMENT(value, TREADLE_TYPE_ERROR, "it is NULL");
        memcpy(place, value, element_bytes(parameter));
        return TREADLE_OK;
    }
    Array array;
    TRY(describe_array(launch, parameter, (const DLTensor*)value, &array));
    if (parameter->role != INDICES) {
        memcpy(place, &array, sizeof array);
        if (parameter->role == INDEXED) memcpy(place + INDEXED_SHAPE_OFFSET, array.shape, sizeof array.shape);
    } else if (value) {
        REQUIRE_OF_ARGUMENT(array.strides[0] == sizeof(int32_t), TREADLE_VALUE_ERROR, "it is not contiguous");
        memcpy(place + INDICES_OFFSET + parameter->axis * sizeof array.data, &array.data, sizeof array.data);
        memcpy(place + INDEXED_SHAPE_OFFSET + parameter->axis * sizeof(int32_t), array.shape, sizeof(int32_t));
    }
    return TREADLE_OK;
}

/* Without a tensor, the device is a GPU if the call has a stream or the export has nothing else. */
static TreadleStatus pack_arguments(Launch* launch, Device* device, const Kernel* kernel, const void* const* values) {
    memset(launch, 0, sizeof *launch);
    launch->kernel = kernel;
    launch->values = values;
    launch->device = device;
    for (int k = 0; k < kernel->count; ++k) TRY(pack_argument(launch, &kernel->parameters[k], values[k]));
    if (!device->backend) device->backend = backend_of(device->has_stream);
    if (!device->backend) device->backend = backend_of(!device->has_stream);
    return TREADLE_OK;
}
