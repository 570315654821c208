package org.openucx.jucx.ucp;

import java.nio.ByteBuffer;
import java.util.BitSet;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxParams;
import org.openucx.jucx.UcxUtils;

/** Options of a worker. Without a wake-up request, every kind of event wakes it. */
public class UcpWorkerParams extends UcxParams {
    final BitSet cpus = new BitSet();
    int events;
    int eventFd = -1;
    ByteBuffer userData;
    long clientId;

    public UcpWorkerParams() {}

    @Override
    public UcpWorkerParams clear() {
        super.clear();
        cpus.clear();
        events = 0;
        eventFd = -1;
        userData = null;
        clientId = 0;
        return this;
    }

    /** Has no effect: every worker is thread-safe. */
    public UcpWorkerParams requestThreadSafety() {
        return this;
    }

    /** A hint: adds a CPU on which the worker will run. */
    public UcpWorkerParams setCpu(int cpuNum) {
        if (cpuNum < 0 || cpuNum >= UcpConstants.UCS_CPU_SETSIZE) {
            throw new UcxException("CPU " + cpuNum + " is not between 0 and 1023");
        }
        fieldMask |= UcpConstants.UCP_WORKER_PARAM_FIELD_CPU_MASK;
        cpus.set(cpuNum);
        return this;
    }

    /** Wakes when a put or get ends. */
    public UcpWorkerParams requestWakeupRMA() {
        return wakeOn(UcpConstants.UCP_WAKEUP_RMA);
    }

    /** Wakes when an atomic ends. */
    public UcpWorkerParams requestWakeupAMO() {
        return wakeOn(UcpConstants.UCP_WAKEUP_AMO);
    }

    /** Wakes when a tagged send ends. */
    public UcpWorkerParams requestWakeupTagSend() {
        return wakeOn(UcpConstants.UCP_WAKEUP_TAG_SEND);
    }

    /** Wakes when a tagged receive ends. */
    public UcpWorkerParams requestWakeupTagRecv() {
        return wakeOn(UcpConstants.UCP_WAKEUP_TAG_RECV);
    }

    /** Wakes when any outgoing operation ends. */
    public UcpWorkerParams requestWakeupTX() {
        return wakeOn(UcpConstants.UCP_WAKEUP_TX);
    }

    /** Wakes on any arrival. */
    public UcpWorkerParams requestWakeupRX() {
        return wakeOn(UcpConstants.UCP_WAKEUP_RX);
    }

    /** Reports only new events, not those that still wait. */
    public UcpWorkerParams requestWakeupEdge() {
        return wakeOn(UcpConstants.UCP_WAKEUP_EDGE);
    }

    /** A direct buffer whose address marks the events in the set of {@link #setEventFD}. */
    public UcpWorkerParams setUserData(ByteBuffer userData) {
        UcxUtils.getAddress(userData);
        fieldMask |= UcpConstants.UCP_WORKER_PARAM_FIELD_USER_DATA;
        this.userData = userData;
        return this;
    }

    /** Reports events in the caller's epoll set, not on a descriptor of the worker's own. */
    public UcpWorkerParams setEventFD(int eventFD) {
        fieldMask |= UcpConstants.UCP_WORKER_PARAM_FIELD_EVENT_FD;
        eventFd = eventFD;
        return this;
    }

    /** The id that {@link UcpEndpointParams#sendClientId} shows to a listener. */
    public UcpWorkerParams setClientId(long clientId) {
        fieldMask |= UcpConstants.UCP_WORKER_PARAM_FIELD_CLIENT_ID;
        this.clientId = clientId;
        return this;
    }

    long fields() {
        return fieldMask;
    }

    private UcpWorkerParams wakeOn(int event) {
        fieldMask |= UcpConstants.UCP_WORKER_PARAM_FIELD_EVENTS;
        events |= event;
        return this;
    }
}
