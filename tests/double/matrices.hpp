// The double's model of mma, ldmatrix and cp.async, after the PTX manual's "Matrix Fragments for mma.m16n8k16 with
// floating point type", "Matrix Fragments for mma.m16n8k8" and "Warp-level matrix load instruction: ldmatrix".
// The lanes' registers are put into whole matrices by the manual's formulas. Nothing here knows the compiler's layouts.
namespace double_matrices {
inline void meet() { double_sync_warp(~0u); }

// Gives what each lane of the warp has offered. That stays in place until the next meeting.
template <class T> UNCOUNTED T** offer(T* own) {
    double_warp_values()[double_lane()] = (unsigned long long)own;
    if (double_sync_warp(~0u) != ~0u) __trap();  // The instructions are `.aligned`: all 32 lanes must be there.
    return (T**)double_warp_values();
}

enum Type { F16, BF16, TF32 };

struct Fragments {
    float* c;
    unsigned a[4], b[2];
};

UNCOUNTED inline float element(Type type, const unsigned* registers, int i) {
    if (type == TF32) return __builtin_bit_cast(float, registers[i] & ~0x1fffu);
    const unsigned short bits = registers[i / 2] >> 16 * (i % 2);
    return type == F16 ? float(__builtin_bit_cast(_Float16, bits)) : __builtin_bit_cast(float, unsigned(bits) << 16);
}

UNCOUNTED inline void multiply(Type type, Fragments** lanes) {
    float a[16][16], b[16][8];
    for (int lane = 0; lane < 32; ++lane) {
        const int group = lane >> 2, thread_in_group = lane % 4;
        const Fragments& own = *lanes[lane];
        if (type == TF32) {
            for (int i = 0; i < 4; ++i)
                a[i == 0 || i == 2 ? group : group + 8][i < 2 ? thread_in_group : thread_in_group + 4] = element(type, own.a, i);
            for (int i = 0; i < 2; ++i) b[i == 0 ? thread_in_group : thread_in_group + 4][group] = element(type, own.b, i);
            continue;
        }
        for (int i = 0; i < 8; ++i)
            a[i < 2 || (4 <= i && i < 6) ? group : group + 8][thread_in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(type, own.a, i);
        for (int i = 0; i < 4; ++i) b[thread_in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(type, own.b, i);
    }
    for (int lane = 0; lane < 32; ++lane) {
        for (int i = 0; i < 4; ++i) {
            const int row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
            double sum = lanes[lane]->c[i];
            for (int k = 0; k < (type == TF32 ? 8 : 16); ++k) sum += double(a[row][k]) * b[k][column];
            lanes[lane]->c[i] = sum;
        }
    }
}

UNCOUNTED inline void mma(Type type, Fragments own) {
    Fragments** lanes = offer(&own);
    if (double_lane() == 0) multiply(type, lanes);
    meet();
}

// Lanes 8 n to 8 n + 7 give the rows of matrix n. Each group of four lanes receives a row, or with `.trans` a column.
UNCOUNTED inline void ldmatrix(unsigned* registers, unsigned count, bool is_transposed, const void* address, const void* site) {
    const unsigned lane = double_lane();
    if (lane < 8 * count) {
        if ((size_t)address % 16) __trap();
        double_access(DOUBLE_LOAD, address, 16, site);
    }
    const unsigned short** rows = offer((const unsigned short*)address);
    for (unsigned n = 0; n < count; ++n) {
        registers[n] = 0;
        for (unsigned half = 0; half < 2; ++half) {
            const unsigned line = lane / 4, along = lane % 4 * 2 + half;
            registers[n] |= unsigned(is_transposed ? rows[8 * n + along][line] : rows[8 * n + line][along]) << 16 * half;
        }
    }
    meet();
}

UNCOUNTED inline void spoil(void* target, unsigned bytes) {
    while (bytes--) ((unsigned char*)target)[bytes] = 0xff;
}
}

// What prelude/matrices.cuh writes in inline PTX.
namespace treadle::ptx {
#define MMA(name, type)                                                                                                 \
    inline void name(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {     \
        double_matrices::mma(double_matrices::type, {c, {a0, a1, a2, a3}, {b0, b1}});                                   \
    }
MMA(mma_f16, F16)
MMA(mma_bf16, BF16)
MMA(mma_tf32, TF32)
#undef MMA

template <int N> void ldmatrix(unsigned (&r)[N], const void* row) { double_matrices::ldmatrix(r, N, false, row, CALLER); }
template <int N> void ldmatrix_trans(unsigned (&r)[N], const void* row) { double_matrices::ldmatrix(r, N, true, row, CALLER); }

// To the nearest, with ties away from zero.
inline unsigned to_tf32(float value) { return value == value ? (__float_as_uint(value) + 0x1000) & ~0x1fffu : 0x7fffe000; }

// The copy may land at any time until it is waited for. So its target is NaN at once, and right only then.
template <int BYTES> __attribute__((always_inline)) inline void copy_async(void* to, const void* from) {
    double_copy(to, from, BYTES);
    double_matrices::spoil(to, BYTES);
}
inline void commit_copies() { double_commit_copies(); }
template <int LEFT> void wait_for_copies() { double_wait_for_copies(LEFT); }
}
