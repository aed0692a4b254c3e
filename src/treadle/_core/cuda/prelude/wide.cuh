// N scalars in one instruction. Their address is a multiple of their size.
template <int BYTES> struct BitsOf;
template <> struct BitsOf<2> { using type = uint16; };
template <> struct BitsOf<4> { using type = uint32; };
template <> struct BitsOf<8> { using type = uint2; };
template <> struct BitsOf<16> { using type = uint4; };

template <class T, int N> TREADLE_INLINE Buffer<T, N> load_wide(const T* address) {
    const auto bits = *(const typename BitsOf<sizeof(T) * N>::type*)address;
    return bitcast<Buffer<T, N>>(bits);
}

template <class T, int N> TREADLE_INLINE void store_wide(T* address, Buffer<T, N> values) {
    using Bits = typename BitsOf<sizeof(T) * N>::type;
    const Bits bits = bitcast<Bits>(values);
    *(Bits*)address = bits;
}
