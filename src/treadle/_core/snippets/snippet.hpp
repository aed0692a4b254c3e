// What a snippet can use, on the CPU and on CUDA. NVRTC has no standard headers.
#ifdef __CUDACC_RTC__
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;
using uintptr_t = unsigned long long;
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define FLT_MAX 3.402823466e38f
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-7f
#define DBL_MAX 1.7976931348623158e308
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define M_PI 3.14159265358979323846
#else
#define _USE_MATH_DEFINES  // for M_PI on Windows
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#endif

// The overloads that the C++ library adds to those headers.
#ifdef TREADLE_C_LIBRARY_ONLY
template <class T> struct TreadleFloat {};
template <> struct TreadleFloat<float> { using type = float; };
#define TREADLE_FLOAT(name)                                                                                           \
    template <class... T> auto name(T... x) -> decltype((typename TreadleFloat<T>::type(), ...), name##f(x...)) {     \
        return name##f(x...);                                                                                         \
    }
#define TREADLE_FLOATS(a, b, c, d, e)                                                                                 \
    TREADLE_FLOAT(a) TREADLE_FLOAT(b) TREADLE_FLOAT(c) TREADLE_FLOAT(d) TREADLE_FLOAT(e)
TREADLE_FLOATS(acos, asin, atan, atan2, cos) TREADLE_FLOATS(sin, tan, acosh, asinh, atanh)
TREADLE_FLOATS(cosh, sinh, tanh, exp, exp2) TREADLE_FLOATS(expm1, log, log10, log1p, log2)
TREADLE_FLOATS(cbrt, fabs, hypot, pow, sqrt) TREADLE_FLOATS(erf, erfc, lgamma, tgamma, ceil)
TREADLE_FLOATS(floor, nearbyint, rint, round, trunc) TREADLE_FLOATS(fmod, remainder, copysign, nextafter, fdim)
TREADLE_FLOATS(fmax, fmin, fma, logb, lround)
inline float ldexp(float x, int exponent) { return ldexpf(x, exponent); }
inline float frexp(float x, int* exponent) { return frexpf(x, exponent); }
inline float modf(float x, float* whole) { return modff(x, whole); }
inline float abs(float x) { return fabsf(x); }
inline double abs(double x) { return fabs(x); }
#ifndef _MSC_VER  // Its C headers have the rest.
inline long abs(long x) { return labs(x); }
inline long long abs(long long x) { return llabs(x); }
#undef isfinite
#undef isinf
#undef isnan
template <class T> bool isfinite(T x) { return __builtin_isfinite(double(x)); }
template <class T> bool isinf(T x) { return __builtin_isinf(double(x)); }
template <class T> bool isnan(T x) { return __builtin_isnan(double(x)); }
#endif
#endif

#ifdef __CUDACC__
#define CUDA_CALLABLE __device__
#else
#define CUDA_CALLABLE
#endif

#ifdef TREADLE_EXPORTED
#define TREADLE_SNIPPET extern "C" __attribute__((visibility("hidden")))
#elif defined(TREADLE_CPU) && defined(_WIN32)
#define TREADLE_SNIPPET extern "C" __declspec(dllexport)
#elif defined(TREADLE_CPU)
#define TREADLE_SNIPPET extern "C" __attribute__((visibility("default")))
#else
#define TREADLE_SNIPPET static CUDA_CALLABLE inline
#endif

#define TREADLE_FUNCTION CUDA_CALLABLE inline

#ifdef TREADLE_CPU
#ifndef WP_TILE_SYNC  // fibers.hpp has these for a block of several lanes.
#define WP_TILE_SYNC() void()
#define WP_TILE_THREAD_IDX 0
#define WP_TILE_BLOCK_DIM 1
#endif
#define WP_PRAGMA_UNROLL
#define WP_PRAGMA_NO_UNROLL
#else
#define WP_TILE_SYNC() __syncthreads()
#define WP_TILE_THREAD_IDX int(threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z))
#define WP_TILE_BLOCK_DIM int(blockDim.x * blockDim.y * blockDim.z)
#define WP_PRAGMA_UNROLL _Pragma("unroll")
#define WP_PRAGMA_NO_UNROLL _Pragma("unroll 1")
#endif

namespace wp {

using int8 = int8_t;
using int16 = int16_t;
using int32 = int32_t;
using int64 = int64_t;
using uint8 = uint8_t;
using uint16 = uint16_t;
using uint32 = uint32_t;
using uint64 = uint64_t;
using float32 = float;
using float64 = double;

template <class To, class From> TREADLE_FUNCTION To reinterpret(const From& value) {
    To result{};
    memcpy((void*)&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}
template <class T> TREADLE_FUNCTION void from_slot(T& value, unsigned long long slot) { value = reinterpret<T>(slot); }
template <class T> TREADLE_FUNCTION unsigned long long to_slot(const T& value) {
    return reinterpret<unsigned long long>(value);
}

// The 16-bit floats convert to and from float, and compute in it.
struct float16 {
    uint16 bits;
    float16() = default;
    TREADLE_FUNCTION float16(float value) {
        const uint32 wide = reinterpret<uint32>(value), size = wide & 0x7fffffffu;
        uint32 narrow = (size - 0x38000000u + 0xfffu + (size >> 13 & 1u)) >> 13;
        if (size < 0x38800000u) narrow = uint32(rintf(fabsf(value) * 16777216.0f));
        if (size >= 0x47800000u) narrow = size > 0x7f800000u ? 0x7e00u : 0x7c00u;
        bits = uint16(narrow | (wide >> 16 & 0x8000u));
    }
    TREADLE_FUNCTION operator float() const {
        const uint32 size = bits & 0x7fffu;
        const uint32 bias = size >= 0x7c00u ? 0x70000000u : 0x38000000u;
        const float value = size < 0x400u ? float(size) / 16777216.0f : reinterpret<float>((size << 13) + bias);
        return bits >> 15 ? -value : value;
    }
    TREADLE_FUNCTION float16& operator+=(float other) { return *this = *this + other; }
    TREADLE_FUNCTION float16& operator-=(float other) { return *this = *this - other; }
};
using half = float16;

struct bfloat16 {
    uint16 bits;
    bfloat16() = default;
    TREADLE_FUNCTION bfloat16(float value) {
        const uint32 wide = value == value ? reinterpret<uint32>(value) : 0x7fc00000u;
        bits = uint16((wide + 0x7fffu + (wide >> 16 & 1u)) >> 16);
    }
    TREADLE_FUNCTION operator float() const { return reinterpret<float>(uint32(bits) << 16); }
    TREADLE_FUNCTION bfloat16& operator+=(float other) { return *this = *this + other; }
    TREADLE_FUNCTION bfloat16& operator-=(float other) { return *this = *this - other; }
};

// Gives a type of N adjacent components its constructors and its arithmetic.
#define TREADLE_COMPOSITE(Self, N)                                                                                    \
    TREADLE_FUNCTION T* flat() { return (T*)this; }                                                                   \
    TREADLE_FUNCTION const T* flat() const { return (const T*)this; }                                                 \
    Self() = default;                                                                                                 \
    TREADLE_FUNCTION Self(T all) { for (unsigned i = 0; i < N; ++i) flat()[i] = all; }                                \
    template <class... Rest> TREADLE_FUNCTION Self(T first, T second, Rest... rest) {                                 \
        static_assert(2 + sizeof...(Rest) == N, "wrong number of components");                                        \
        const T given[] = {first, second, T(rest)...};                                                                \
        for (unsigned i = 0; i < N; ++i) flat()[i] = given[i];                                                        \
    }                                                                                                                 \
    TREADLE_FUNCTION Self& operator+=(const Self& b) {                                                                \
        for (unsigned i = 0; i < N; ++i) flat()[i] += b.flat()[i];                                                    \
        return *this;                                                                                                 \
    }                                                                                                                 \
    TREADLE_FUNCTION Self& operator-=(const Self& b) { return *this += -b; }                                          \
    TREADLE_FUNCTION Self& operator*=(T s) {                                                                          \
        for (unsigned i = 0; i < N; ++i) flat()[i] = flat()[i] * s;                                                   \
        return *this;                                                                                                 \
    }                                                                                                                 \
    friend TREADLE_FUNCTION Self operator/(Self a, T s) {                                                             \
        for (unsigned i = 0; i < N; ++i) a.flat()[i] = a.flat()[i] / s;                                               \
        return a;                                                                                                     \
    }                                                                                                                 \
    friend TREADLE_FUNCTION Self operator+(Self a, const Self& b) { return a += b; }                                  \
    friend TREADLE_FUNCTION Self operator-(Self a, const Self& b) { return a -= b; }                                  \
    friend TREADLE_FUNCTION Self operator-(Self a) { return a *= T(-1); }                                             \
    friend TREADLE_FUNCTION Self operator*(Self a, T s) { return a *= s; }                                            \
    friend TREADLE_FUNCTION Self operator*(T s, Self a) { return a *= s; }

template <unsigned Length, class T> struct vec_t {
    T c[Length] = {};
    TREADLE_COMPOSITE(vec_t, Length)
    TREADLE_FUNCTION T& operator[](int i) { return c[i]; }
    TREADLE_FUNCTION T operator[](int i) const { return c[i]; }
};

template <unsigned Rows, unsigned Columns, class T> struct mat_t {
    T data[Rows][Columns] = {};
    TREADLE_COMPOSITE(mat_t, Rows * Columns)
};

template <class T> struct quat_t {
    T x{}, y{}, z{}, w{};
    TREADLE_COMPOSITE(quat_t, 4)
    TREADLE_FUNCTION T& operator[](int i) { return flat()[i]; }
    TREADLE_FUNCTION T operator[](int i) const { return flat()[i]; }
};

template <class T> struct transform_t {
    vec_t<3, T> p;
    quat_t<T> q;
    TREADLE_COMPOSITE(transform_t, 7)
    TREADLE_FUNCTION transform_t(const vec_t<3, T>& p, const quat_t<T>& q) : p(p), q(q) {}
};

#define TREADLE_ALIASES(suffix, T)                                                                                    \
    using vec2##suffix = vec_t<2, T>;                                                                                 \
    using vec3##suffix = vec_t<3, T>;                                                                                 \
    using vec4##suffix = vec_t<4, T>;                                                                                 \
    using mat22##suffix = mat_t<2, 2, T>;                                                                             \
    using mat33##suffix = mat_t<3, 3, T>;                                                                             \
    using mat44##suffix = mat_t<4, 4, T>;                                                                             \
    using quat##suffix = quat_t<T>;                                                                                   \
    using transform##suffix = transform_t<T>;
TREADLE_ALIASES(, float)
TREADLE_ALIASES(f, float)
TREADLE_ALIASES(d, double)
TREADLE_ALIASES(h, float16)
TREADLE_ALIASES(i, int32)
TREADLE_ALIASES(ui, uint32)
TREADLE_ALIASES(l, int64)
using spatial_vector = vec_t<6, float>;
using spatial_matrix = mat_t<6, 6, float>;

// Laid out as an array descriptor, so that it can be a field of a struct in memory. Nothing here checks an index.
template <class T> struct array_t {
    T* data = nullptr;
    T* grad = nullptr;
    int32 shape[4] = {};
    int64 strides[4] = {};  // in bytes

    TREADLE_FUNCTION operator T*() const { return data; }
    TREADLE_FUNCTION bool empty() const { return !data; }
};

// The gradient of an array. If the array has none, `adj_x[i]` reads as zero and forgets what is written.
template <class T> struct gradient_t : array_t<T> {
    T nowhere{};
    template <class Index> TREADLE_FUNCTION T& operator[](Index i) { return this->data ? this->data[i] : nowhere = T{}; }
};

template <class T> TREADLE_FUNCTION T* address(const array_t<T>& a, int i, int j = 0, int k = 0, int l = 0) {
    return (T*)((char*)a.data + i * a.strides[0] + j * a.strides[1] + k * a.strides[2] + l * a.strides[3]);
}
template <class T, class... Indices> TREADLE_FUNCTION T& index(const array_t<T>& a, Indices... indices) {
    return *address(a, indices...);
}

template <class T, class... Indices> TREADLE_FUNCTION T& index(gradient_t<T>& a, Indices... indices) {
    return a.data ? *address(a, indices...) : a[0];
}

template <class T> struct Exactly { using type = T; };

template <class T> TREADLE_FUNCTION T atomic_add(T* place, typename Exactly<T>::type value) {
#ifdef __CUDACC__
    return atomicAdd(place, value);
#else
    T old, sum;
    __atomic_load(place, &old, __ATOMIC_RELAXED);
    do sum = old + value;
    while (!__atomic_compare_exchange(place, &old, &sum, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
    return old;
#endif
}

template <class T> TREADLE_FUNCTION T atomic_add(const array_t<T>& a, int i, typename Exactly<T>::type value) {
    return atomic_add(address(a, i), value);
}
template <class T> TREADLE_FUNCTION T atomic_add(const array_t<T>& a, int i, int j, typename Exactly<T>::type value) {
    return atomic_add(address(a, i, j), value);
}

using ::cos;
using ::exp;
using ::floor;
using ::log;
using ::pow;
using ::sin;
using ::sqrt;
using ::tanh;

template <class T> TREADLE_FUNCTION T min(T a, T b) { return b < a ? b : a; }
template <class T> TREADLE_FUNCTION T max(T a, T b) { return a < b ? b : a; }
template <class T> TREADLE_FUNCTION T abs(T a) { return a < T(0) ? T(-a) : a; }
template <class T> TREADLE_FUNCTION T clamp(T x, T low, T high) { return wp::min(wp::max(x, low), high); }

template <unsigned N, class T> TREADLE_FUNCTION T dot(const vec_t<N, T>& a, const vec_t<N, T>& b) {
    T sum = T(0);
    for (unsigned i = 0; i < N; ++i) sum += a.c[i] * b.c[i];
    return sum;
}
template <unsigned N, class T> TREADLE_FUNCTION T length(const vec_t<N, T>& a) { return sqrt(dot(a, a)); }
template <unsigned N, class T> TREADLE_FUNCTION vec_t<N, T> normalize(const vec_t<N, T>& a) {
    return length(a) > T(0) ? a / length(a) : vec_t<N, T>();
}
template <class T> TREADLE_FUNCTION vec_t<3, T> cross(const vec_t<3, T>& a, const vec_t<3, T>& b) {
    return {a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]};
}
template <unsigned R, unsigned C, class T> TREADLE_FUNCTION vec_t<R, T> mul(const mat_t<R, C, T>& m, const vec_t<C, T>& v) {
    vec_t<R, T> product;
    for (unsigned r = 0; r < R; ++r)
        for (unsigned c = 0; c < C; ++c) product.c[r] += m.data[r][c] * v.c[c];
    return product;
}
template <unsigned R, unsigned N, unsigned C, class T>
TREADLE_FUNCTION mat_t<R, C, T> mul(const mat_t<R, N, T>& a, const mat_t<N, C, T>& b) {
    mat_t<R, C, T> product;
    for (unsigned r = 0; r < R; ++r)
        for (unsigned c = 0; c < C; ++c)
            for (unsigned k = 0; k < N; ++k) product.data[r][c] += a.data[r][k] * b.data[k][c];
    return product;
}
template <class T> TREADLE_FUNCTION quat_t<T> mul(const quat_t<T>& a, const quat_t<T>& b) {
    const vec_t<3, T> u(a.x, a.y, a.z), v(b.x, b.y, b.z), axis = a.w * v + b.w * u + cross(u, v);
    return {axis[0], axis[1], axis[2], a.w * b.w - dot(u, v)};
}

// The operators by name. Other built-ins are printed from the library for the snippets that name them.
template <class A, class B> TREADLE_FUNCTION auto add(const A& a, const B& b) -> decltype(a + b) { return a + b; }
template <class A, class B> TREADLE_FUNCTION auto sub(const A& a, const B& b) -> decltype(a - b) { return a - b; }
template <class A, class B> TREADLE_FUNCTION auto mul(const A& a, const B& b) -> decltype(a * b) { return a * b; }
template <class A, class B> TREADLE_FUNCTION auto div(const A& a, const B& b) -> decltype(a / b) { return a / b; }
template <class A> TREADLE_FUNCTION A neg(const A& a) { return -a; }

}  // namespace wp
