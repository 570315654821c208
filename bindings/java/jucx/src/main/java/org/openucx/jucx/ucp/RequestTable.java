package org.openucx.jucx.ucp;

import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import java.util.stream.Collectors;

/**
 * A worker's pending requests. The JNI layer knows each by its slot, which is cheaper than a global
 * reference, and the table keeps their buffers reachable.
 */
final class RequestTable {
    private UcpRequest[] requests = new UcpRequest[64];
    private int[] freeSlots = new int[64];
    private int freeCount;
    private int used;

    int add(UcpRequest request) {
        if (freeCount == 0 && used == requests.length) {
            freeSlots = new int[2 * used];
            requests = Arrays.copyOf(requests, 2 * used);
        }
        int slot = freeCount > 0 ? freeSlots[--freeCount] : used++;
        requests[slot] = request;
        return slot;
    }

    UcpRequest remove(int slot) {
        UcpRequest request = requests[slot];
        requests[slot] = null;
        freeSlots[freeCount++] = slot;
        return request;
    }

    List<UcpRequest> removeAll() {
        List<UcpRequest> all =
            Arrays.stream(requests).filter(Objects::nonNull).collect(Collectors.toList());
        Arrays.fill(requests, null);
        freeCount = 0;
        used = 0;
        return all;
    }
}
