/* The records that describe an exported function, and one call of it. */

enum { MOST_AXES = 4 };

typedef union {
    int8_t i8;
    int16_t i16;
    int32_t i32;
    int64_t i64;
    float f32;
    double f64;
} Scalar;

/* An array as a kernel gets it. Its gradient has the same strides, which are in bytes. */
typedef struct __attribute__((may_alias)) {
    char *data, *grad;
    int32_t shape[MOST_AXES];
    int64_t strides[MOST_AXES];
} Array;

/* An indexed array is one parameter for its data, and then one for the indices of each axis. */
typedef enum { VALUE, ARRAY, INDEXED, INDICES } Role;

typedef struct {
    const char *name, *expected;
    Role role;
    bool is_written;
    DLDataType scalar;
    int ndim;       /* of an array */
    int inner_ndim; /* of its element, or of the value */
    int64_t inner_shape[2];
    size_t offset;
    int axis;          /* of `INDICES` */
    const char* usual; /* the bytes of its default, or NULL */
} Parameter;

/* As in passes/analysis/thread_range.py. A list of them ends with a scale of zero. */
typedef struct {
    int parameter;
    size_t offset; /* of the int32 that bounds the threads */
    int64_t scale, shift;
    bool is_limit, is_needed;
} Extent;

/* A kernel for one kind of device. */
typedef struct {
    int axes;                         /* of its launches, or 0 if one thread does it all */
    const Extent* extents[MOST_AXES]; /* NULL where an axis is unknown */
    unsigned block_axes;              /* a bit for each */
    bool lanes_may_repeat, needs_whole_blocks, cooperates, syncs_grid;
    uint32_t block[3]; /* that it was compiled for */
    const void* code;  /* a `CpuCode` or a `CudaCode`; for a backward pass, a `Gradient` */
} Build;

typedef struct Launch Launch;
typedef struct Device Device;

typedef struct {
    const char* name;
    int count;
    const Parameter* parameters;
    TreadleStatus (*run)(Launch* launch);
    bool has_result;
    const Build* builds;                            /* for the CPU and for CUDA; NULL unless a call is a launch */
    void (*configure)(TreadleLaunchConfig* config); /* as given at export, or NULL */
    long config_process; /* the only one in which its streams, events and arrays exist, or 0 */
} Kernel;

struct Launch {
    const Kernel* kernel;
    const void* const* values; /* a DLTensor or NULL for each array, and the address of each other value */
    Device* device;
    const Build* build;
    bool has_config;
    TreadleLaunchConfig config;
    int64_t threads;
    void* object; /* the mesh, tree or grid that a call is about */
    uint64_t result;
    /* Code for CUDA reads from here on, if it has a grid of its own. */
    struct {
        uint32_t count, extents[3], factors[3], shifts[3];
    } numbering;
    /* Other code for CUDA reads from here on. These are zeros, so a failed check has nowhere to report, and traps. */
    uint64_t fault_record[2];
    /* Code for the CPU reads from here on. */
    int64_t ndim, extents[MOST_AXES];
    char arguments[TREADLE_MOST_ARGUMENT_BYTES];
};

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t divide_up(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }
static int64_t volume(const uint32_t* dim) { return (int64_t)dim[0] * dim[1] * dim[2]; }
