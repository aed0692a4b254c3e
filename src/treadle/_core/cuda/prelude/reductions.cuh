// Combine one value from each lane of a warp, in a fixed order. The first lane gets the result; in a block of one warp, all.
template <int WIDTH, class T, class Combine> TREADLE_INLINE T warp_reduce(T value, Combine combine) {
    const int32 warp = hardware_lane() / 32, place = hardware_lane() % 32;
    const int32 running = WIDTH % 32 && warp == WIDTH / 32 ? WIDTH % 32 : 32;
    const uint32 mask = 0xffffffffu >> (32 - running);
#pragma unroll
    for (int32 distance = 16; distance > 0; distance /= 2) {
        const T other = bitcast<T>(__shfl_down_sync(mask, Word<T>(to_slot(value)), distance));
        if (WIDTH % 32 == 0 || place + distance < running) value = combine(value, other);
    }
    return WIDTH > 32 ? value : bitcast<T>(__shfl_sync(mask, Word<T>(to_slot(value)), 0));
}
