/* Counts races in shared memory, whatever order the threads happen to run in: accesses to a byte that another thread has
 * used since the block's last barrier, unless both only load or both are atomic. Barriers within a warp order nothing.
 */
#include "double.h"

enum { MOST_SHARED_BYTES = 256 << 10, SEVERAL = 0xffff };

static struct {
    unsigned long epoch;
    unsigned short users[ATOMIC + 1]; /* for each kind of access: zero, a thread's number from 1, or SEVERAL */
} history[MOST_SHARED_BYTES];

void watch_for_races(AccessKind kind, long offset, unsigned bytes) {
    if (!double_is_counting || offset < 0) return;
    const unsigned long epoch = running_epoch();
    const unsigned short own = running_lane() + 1;
    bool races = false;
    for (typeof(*history)* byte = history + offset; byte < history + offset + bytes; ++byte) {
        if (byte->epoch != epoch) *byte = (typeof(*history)){epoch};
        for (AccessKind other = LOAD; other <= ATOMIC; ++other)
            races |= byte->users[other] && byte->users[other] != own && (other != kind || kind == STORE);
        byte->users[kind] = byte->users[kind] && byte->users[kind] != own ? SEVERAL : own;
    }
    tally.shared_races += races;
}
