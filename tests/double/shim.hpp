// What CUDA C++ has built in, for the host's compiler. It includes no headers, so that each kernel builds quickly.
#define __CUDACC_RTC__
#define __global__
#define __device__
#define __host__
#define __constant__
#define __shared__ thread_local
#ifdef __SANITIZE_THREAD__  // counters.c tells instructions apart by their addresses.
#define __forceinline__ inline __attribute__((always_inline))
#else
#define __forceinline__ inline
#endif
#define UNCOUNTED __attribute__((no_sanitize_thread))
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __block_size__(...)
#define __maxnreg__(...)

struct dim3 { unsigned x, y, z; };

#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);

extern "C" {
// From threads.c.
extern const struct Place {
    dim3 thread, block, block_dim, grid_dim;
    unsigned cluster_rank, shared_bytes;
    unsigned long long grid_id;
} double_place;
void double_yield();
void double_sync_block();
void double_sync_cluster();
void double_trap();
int double_count(bool counts);
unsigned double_sync_warp(unsigned mask);
unsigned long long double_exchange(unsigned mask, unsigned long long value, int source);
unsigned long long* double_warp_values();
unsigned double_active_lanes();
void double_copy(void* target, const void* source, unsigned bytes);
void double_commit_copies();
void double_wait_for_copies(unsigned groups_left);

// From counters.c. `site` stands for the instruction.
enum DoubleAccess { DOUBLE_LOAD, DOUBLE_STORE, DOUBLE_ATOMIC };
void double_access(DoubleAccess kind, const void* address, unsigned bytes, const void* site);

int printf(const char*, ...);
void* memcpy(void*, const void*, __SIZE_TYPE__);
UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(round) UNARY(exp) UNARY(log) UNARY(log2) UNARY(log10)
UNARY(cbrt) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh)
UNARY(erf) UNARY(erfc) UNARY(fabs) BINARY(fmod) BINARY(fmin) BINARY(fmax) BINARY(copysign) BINARY(pow) BINARY(atan2)
BINARY(nextafter)
double fma(double, double, double);
float fmaf(float, float, float);
}

thread_local __align__(16) char shared_memory[256 << 10];
extern "C" char* find_shared_memory() { return shared_memory; }

#define threadIdx double_place.thread
#define blockIdx double_place.block
#define blockDim double_place.block_dim
#define gridDim double_place.grid_dim

inline void __syncthreads() { double_sync_block(); }
inline void __nanosleep(unsigned) { double_yield(); }
inline void __trap() { double_trap(); }
inline void __threadfence() {}
inline void __threadfence_system() {}
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __clzll(unsigned long long bits) { return bits ? __builtin_clzll(bits) : 64; }
extern "C" inline void cudaGraphSetConditional(unsigned long long handle, unsigned value) { *(unsigned*)handle = value; }

inline unsigned double_lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }

// The value of another lane of the warp, or its own if `is_inside` is false. Junk if that lane does not take part.
template <class T> T double_shuffle(unsigned mask, T value, unsigned source, bool is_inside) {
    unsigned long long bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = double_exchange(mask, bits, is_inside ? source : double_lane());
    memcpy(&value, &bits, sizeof value);
    return value;
}
template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return double_shuffle(mask, value, (double_lane() & -width) + (source & (width - 1)), true);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = 32) {
    return double_shuffle(mask, value, double_lane() + distance, double_lane() % width + distance < width);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = 32) {
    return double_shuffle(mask, value, double_lane() - distance, double_lane() % width >= distance);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flips, int width = 32) {
    return double_shuffle(mask, value, double_lane() ^ flips, (double_lane() ^ flips) / width <= double_lane() / width);
}
inline unsigned __ballot_sync(unsigned mask, int condition) { return double_exchange(mask, condition != 0, -1); }
inline int __any_sync(unsigned mask, int condition) { return __ballot_sync(mask, condition) != 0; }
inline int __all_sync(unsigned mask, int condition) { return !__any_sync(mask, !condition); }
inline void __syncwarp(unsigned mask = ~0u) { double_sync_warp(mask); }
#define __activemask double_active_lanes

// What mostly snippets and textures use.
using size_t = __SIZE_TYPE__;
constexpr int warpSize = 32;
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) int2 { int x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline int __syncthreads_count(int condition) { return double_count(condition); }
inline int __syncthreads_or(int condition) { return double_count(condition) != 0; }
inline int __syncthreads_and(int condition) { return double_count(!condition) == 0; }
inline void __threadfence_block() {}
inline size_t __cvta_generic_to_shared(const void* address) { return (const char*)address - shared_memory; }
template <class T> T __ldg(const T* address) { return *address; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return float(1 / sqrt(double(x))); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline bool isnan(double x) { return __builtin_isnan(x); }
template <class A, class B> auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> auto max(A a, B b) { return a < b ? b : a; }

// One thread runs at a time.
template <class T> UNCOUNTED T exchange(T* address, T value, const void* site) {
    double_access(DOUBLE_ATOMIC, address, sizeof(T), site);
    const T old = *address;
    *address = value;
    return old;
}
#define CALLER __builtin_return_address(0)
#define ATOMIC(T, name, updated) UNCOUNTED inline T name(T* at, T value) { return exchange<T>(at, updated, CALLER); }
#define INTEGER_ATOMICS(T)                                                                  \
    ATOMIC(T, atomicAdd, *at + value)                                                       \
    ATOMIC(T, atomicMin, value < *at ? value : *at)                                         \
    ATOMIC(T, atomicMax, value > *at ? value : *at)                                         \
    ATOMIC(T, atomicAnd, *at & value)                                                       \
    ATOMIC(T, atomicOr, *at | value)                                                        \
    ATOMIC(T, atomicXor, *at ^ value)                                                       \
    ATOMIC(T, atomicExch, value)                                                            \
    UNCOUNTED inline T atomicCAS(T* at, T expected, T value) {                              \
        const T old = exchange<T>(at, *at == expected ? value : *at, CALLER);               \
        if (old != expected) double_yield(); /* The caller may be waiting for another thread. */ \
        return old;                                                                         \
    }
INTEGER_ATOMICS(int)
INTEGER_ATOMICS(unsigned)
INTEGER_ATOMICS(long long)
INTEGER_ATOMICS(unsigned long long)
ATOMIC(float, atomicAdd, *at + value)
ATOMIC(double, atomicAdd, *at + value)

// From textures.c.
extern "C" bool double_fetch(unsigned long long texture, int rank, const float* at, float lod, bool as_integers, double* channels);
template <class Four> Four fetch(unsigned long long texture, int rank, float x, float y, float z, float lod) {
    using Channel = decltype(Four::x);
    const float at[] = {x, y, z};
    double found[4];
    if (!double_fetch(texture, rank, at, lod, Channel(0.5) == 0, found)) __trap();
    return {Channel(found[0]), Channel(found[1]), Channel(found[2]), Channel(found[3])};
}
template <class T> T tex1DLod(unsigned long long t, float x, float lod) { return fetch<T>(t, 1, x, 0, 0, lod); }
template <class T> T tex2DLod(unsigned long long t, float x, float y, float lod) { return fetch<T>(t, 2, x, y, 0, lod); }
template <class T> T tex3DLod(unsigned long long t, float x, float y, float z, float lod) { return fetch<T>(t, 3, x, y, z, lod); }

// What the prelude writes in inline PTX.
namespace treadle::ptx {
inline unsigned short to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
UNCOUNTED inline unsigned short atomic_add_half(unsigned short* at, unsigned short bits) {
    return exchange(at, to_half(from_half(*at) + from_half(bits)), CALLER);
}
inline unsigned long long grid_id() { return double_place.grid_id; }
inline unsigned dynamic_smem_size() { return double_place.shared_bytes; }
inline int cluster_rank() { return double_place.cluster_rank; }
inline void cluster_sync() { double_sync_cluster(); }
inline void launch_dependents() {}
inline void wait_for_dependencies() {}
}

template <class Arguments> void call_entry(void (*entry)(Arguments), const void* bytes) {
    Arguments arguments;
    memcpy(&arguments, bytes, sizeof arguments);
    entry(arguments);
}
inline void call_entry(void (*entry)(), const void*) { entry(); }
