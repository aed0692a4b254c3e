// Neighbouring lanes that are here together with one address. The first of them speaks for all.
struct Segment {
    uint32 mask;
    int32 length;  // from this lane to the segment's end
    bool is_first;

    TREADLE_INLINE Segment(uint32 active, const void* address) : mask(active) {
        const int32 lane = hardware_lane() % 32;
        const uint64 before = __shfl_up_sync(mask, uint64(address), 1);
        is_first = !(mask << 1 >> lane & 1) || before != uint64(address);
        const uint32 ends = (__ballot_sync(mask, is_first) | ~mask) >> lane >> 1;
        length = ends ? __ffs(ends) : 32 - lane;
    }

    // The first lane gets the result. What a shuffle brings from beyond the segment is not used.
    template <class T, class Combine> TREADLE_INLINE T reduce(T value, Combine combine) const {
#pragma unroll
        for (int32 distance = 1; distance < 32; distance *= 2) {
            const T other = bitcast<T>(__shfl_down_sync(mask, Word<T>(to_slot(value)), distance));
            if (distance < length) value = combine(value, other);
        }
        return value;
    }
};
