// Tensor cores and asynchronous copies, from sm_80 on. The whole warp takes part in `mma` and `ldmatrix`.
#ifdef __CUDACC__
namespace ptx {
TREADLE_INLINE uint32 in_shared_memory(const void* address) { return uint32(__cvta_generic_to_shared(address)); }

#define TREADLE_MMA(NAME, SHAPE)                                                                                        \
    TREADLE_INLINE void mma_##NAME(float (&c)[4], uint32 a0, uint32 a1, uint32 a2, uint32 a3, uint32 b0, uint32 b1) {   \
        asm volatile("mma.sync.aligned." #SHAPE ".row.col.f32." #NAME "." #NAME ".f32 "                                 \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                  \
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                   \
                     : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                                           \
    }
TREADLE_MMA(f16, m16n8k16)
TREADLE_MMA(bf16, m16n8k16)
TREADLE_MMA(tf32, m16n8k8)

#define TREADLE_LDMATRIX(NAME, QUALIFIER)                                                                               \
    TREADLE_INLINE void NAME(uint32 (&r)[2], const void* row) {                                                         \
        asm volatile("ldmatrix.sync.aligned.m8n8.x2" QUALIFIER ".shared.b16 {%0, %1}, [%2];"                            \
                     : "=r"(r[0]), "=r"(r[1]) : "r"(in_shared_memory(row)) : "memory");                                 \
    }                                                                                                                   \
    TREADLE_INLINE void NAME(uint32 (&r)[4], const void* row) {                                                         \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" QUALIFIER ".shared.b16 {%0, %1, %2, %3}, [%4];"                    \
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(in_shared_memory(row)) : "memory");         \
    }
TREADLE_LDMATRIX(ldmatrix, "")
TREADLE_LDMATRIX(ldmatrix_trans, ".trans")

TREADLE_INLINE uint32 to_tf32(float value) {
    uint32 bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
}

// Only copies of 16 bytes can bypass the first cache.
template <int BYTES> TREADLE_INLINE void copy_async(void* to, const void* from) {
    const uint32 target = in_shared_memory(to);
    const uint64 source = __cvta_generic_to_global(from);
    if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
    else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target), "l"(source), "n"(BYTES) : "memory");
}
TREADLE_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LEFT> TREADLE_INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory"); }
}
#endif
