/* The launches of `sort_bits` in utils/radix.py. The kernels that count and move are those for the type of the keys. */

typedef TreadleStatus (*CountChunks)(const Launch*, int64_t, Array, int32_t, int32_t, int32_t, int32_t, int32_t, Array);
typedef TreadleStatus (*MoveChunks)(const Launch*, int64_t, Array, int32_t, int32_t, int32_t, int32_t, int32_t, Array,
                                    Array, Array);

static TreadleStatus sort_bits(const Launch* call, CountChunks count_chunks, MoveChunks move_chunks, Array keys,
                               Array values, int32_t count, int begin_bit, int end_bit) {
    static const int64_t chunking[2][2] = TREADLE_SORT_CHUNKS; /* the shortest and the most, for each device */
    enum { DIGITS = 1 << TREADLE_DIGIT_BITS };
    Device* device = call->device;
    const int64_t* rule = chunking[device->backend->is_cuda];
    const int32_t chunk = (int32_t)(divide_up(count, rule[1]) > rule[0] ? divide_up(count, rule[1]) : rule[0]);
    const int64_t parts = divide_up(count, chunk);
    Array counts, totals;
    TRY(make_scratch(device, parts, DIGITS * sizeof(int32_t), &counts));
    TRY(make_scratch(device, DIGITS, sizeof(int32_t), &totals));
    counts.shape[1] = DIGITS, counts.strides[1] = sizeof(int32_t);
    int32_t source = 0;
    for (int shift = begin_bit; shift < end_bit; shift += TREADLE_DIGIT_BITS, source = count - source) {
        const int32_t mask = (1 << least(TREADLE_DIGIT_BITS, end_bit - shift)) - 1;
        TRY(count_chunks(call, parts, keys, source, count, chunk, shift, mask, counts));
        TRY(run_accumulate_counts(call, mask + 1, counts, totals));
        TRY(move_chunks(call, parts, keys, source, count, chunk, shift, mask, counts, totals, values));
    }
    const size_t key_bytes = source * (size_t)keys.strides[0], value_bytes = source * (size_t)values.strides[0];
    TRY(device->backend->copy(device, keys.data, keys.data + key_bytes, key_bytes));
    return device->backend->copy(device, values.data, values.data + value_bytes, value_bytes);
}
