package org.openucx.jucx.ucp;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.HashSet;
import java.util.Map;
import java.util.Set;
import org.laneway.jni.Native;
import org.openucx.jucx.UcxCallback;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxUtils;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

/**
 * The inside of a worker. Its monitor is the worker's lock, and guards everything that belongs to
 * the worker, so no handle can be freed between its check and its use.
 *
 * <p>Only active-message handlers run inside the library. All other callbacks are events that the
 * JNI layer queues, and that are dispatched here once the library has returned.
 */
final class Engine implements Native.Receiver {
    private static final class Handler {
        final UcpAmRecvCallback callback;
        /** Read by the JNI layer for as long as the handler is set. */
        final ByteBuffer route;

        Handler(UcpAmRecvCallback callback, ByteBuffer route) {
            this.callback = callback;
            this.route = route;
        }
    }

    private static final int MAX_SUPPRESSED = 16;

    final UcpContext context;
    final Sleeper sleeper;
    /** By native handle, until the library has finished closing them. */
    final Map<Long, UcpEndpoint> endpoints = new HashMap<>();
    /** By id, which unlike a handle is never reused, so a late event finds nobody. */
    final Map<Long, UcpEndpoint> watchedEndpoints = new HashMap<>();
    final Map<Long, UcpListener> listeners = new HashMap<>();
    final Map<Long, UcpAmData> keptData = new HashMap<>();
    final Set<UcpRemoteKey> keys = new HashSet<>();
    /** Stays valid for a while after closing begins, and is 0 once that is done. */
    long handle;
    volatile boolean closed;

    private final ByteBuffer mailbox =
        ByteBuffer.allocateDirect(Native.MAILBOX_SIZE).order(ByteOrder.nativeOrder());
    private final RequestTable pending = new RequestTable();
    /** Never read: the library reports its address. */
    private final ByteBuffer userData;
    private final int foreignEventFd;
    private Handler[] handlers = {};
    private UcpAmData currentData;
    private int handlerDepth;
    private boolean destroying;
    private long lastId;
    /** What callbacks threw, for the caller of progress. */
    private Throwable thrown;

    Engine(UcpContext context, UcpWorkerParams params) {
        this.context = context;
        userData = params.userData;
        foreignEventFd = params.eventFd;
        synchronized (context.lock) {
            handle = Checks.succeeded(
                Native.workerCreate(context.openHandle(), params.fields(), params.events,
                                    params.eventFd,
                                    userData == null ? 0 : UcxUtils.getAddress(userData),
                                    params.clientId, params.cpus.toLongArray(), mailbox, this),
                "make a worker");
            sleeper = new Sleeper(handle);
            context.workers.add(this);
        }
    }

    long openHandle() {
        if (closed) {
            throw Checks.closed("worker");
        }
        return handle;
    }

    long newId() {
        return ++lastId;
    }

    long mailbox(int offset) {
        return mailbox.getLong(offset);
    }

    void require(long feature, String request) {
        if ((context.features & feature) == 0) {
            throw new UcxException("The context lacks a feature; make it with " + request + "()");
        }
    }

    synchronized UcpRequest post(UcpRequest request) {
        openHandle();
        long endpoint = request.endpoint == null ? 0 : request.endpoint.openHandle();
        long result = start(request, endpoint);
        if (result < 0 && request.callback == null) {
            end(request, (int) result);
            throw Checks.failure((int) result, "start the operation");
        }
        if (result <= 0) {
            complete(request, (int) result);
        }
        return request;
    }

    /** Closing reports through the request alone, and works while the worker closes. */
    UcpRequest closeEndpoint(UcpEndpoint endpoint, long endpointHandle, int flags) {
        UcpRequest request = new UcpRequest(Native.OP_ENDPOINT_CLOSE, null).flags(flags);
        request.endpoint = endpoint;
        long result = start(request, endpointHandle);
        if (result <= 0) {
            end(request, (int) result);
        }
        return request;
    }

    private long start(UcpRequest request, long endpoint) {
        long memory = acquire(request);
        if (request.data != null) {
            request.data.consume();
        } else if (request.message != null) {
            request.message.consume();
        }
        request.engine = this;
        int slot = pending.add(request);
        long result = Native.post(handle, request.operation, endpoint, request.address,
                                  request.size, request.layout, request.first, request.second,
                                  request.third, request.flags, request.memoryType, memory, slot);
        if (result > 0) {
            request.handle = result;
        } else {
            pending.remove(slot);
            request.recvSize = mailbox(Native.MAILBOX_FIRST);
            request.senderTag = mailbox(Native.MAILBOX_SECOND);
        }
        return result;
    }

    /** Takes hold of the request's key and memory, or of neither. Returns the memory's handle. */
    private long acquire(UcpRequest request) {
        if (request.key != null) {
            request.second = request.key.acquire(request.endpoint);
        }
        try {
            return request.memory == null ? 0
                : request.memory.acquire(context, request.address,
                    request.layout == Native.LAYOUT_CONTIGUOUS ? request.size : 0);
        } catch (UcxException refused) {
            if (request.key != null) {
                request.key.release();
            }
            throw refused;
        }
    }

    private void end(UcpRequest request, int status) {
        if (request.key != null) {
            request.key.release();
        }
        if (request.memory != null) {
            request.memory.release();
        }
        if (request.operation == Native.OP_ENDPOINT_CLOSE) {
            request.endpoint.forget();
        }
        request.handle = 0;
        request.buffer = null;
        request.callback = null;
        request.setStatus(status);
    }

    private void complete(UcpRequest request, int status) {
        UcxCallback callback = request.callback;
        end(request, status);
        if (callback == null) {
            return;
        }
        if (status == STATUS.UCS_OK) {
            callback.onSuccess(request);
        } else {
            callback.onError(status, Native.statusText(status));
        }
    }

    synchronized int progress() throws Exception {
        if (handlerDepth > 0) {
            throw new UcxException("An active-message handler cannot call progress. Return"
                + " UCS_INPROGRESS from it, and go on in a callback");
        }
        openHandle();
        int count = advance();
        if (thrown != null) {
            Throwable first = thrown;
            thrown = null;
            if (first instanceof Error) {
                throw (Error) first;
            }
            throw first instanceof Exception ? (Exception) first : new Exception(first);
        }
        return count;
    }

    /** Progress that leaves exceptions for later. Returns false where progress is impossible. */
    synchronized boolean tryProgress() {
        if (closed || handlerDepth > 0) {
            return false;
        }
        advance();
        return true;
    }

    private int advance() {
        int count = Native.progress(handle);
        count += dispatchEvents();
        if (closed) {
            close();
        }
        return count;
    }

    /** A callback may close the worker, which empties the queue and so ends this loop. */
    int dispatchEvents() {
        int count = 0;
        while (mailbox(Native.MAILBOX_WAITING) != 0) {
            Native.takeEvent(handle);
            count++;
            try {
                dispatch((int) mailbox(Native.MAILBOX_KIND), mailbox(Native.MAILBOX_ID),
                         (int) mailbox(Native.MAILBOX_STATUS));
            } catch (Throwable t) {
                remember(t);
            }
        }
        return count;
    }

    private void dispatch(int kind, long id, int status) throws Exception {
        if (kind == Native.EVENT_COMPLETION) {
            UcpRequest request = pending.remove((int) id);
            request.recvSize = mailbox(Native.MAILBOX_FIRST);
            request.senderTag = mailbox(Native.MAILBOX_SECOND);
            complete(request, status);
        } else if (kind == Native.EVENT_CONNECTION) {
            listeners.get(id).onConnection(mailbox(Native.MAILBOX_FIRST));
        } else {
            UcpEndpoint endpoint = watchedEndpoints.get(id);
            if (endpoint != null) {
                endpoint.onError(status);
            }
        }
    }

    private void remember(Throwable t) {
        if (thrown == null) {
            thrown = t;
        } else if (thrown != t && thrown.getSuppressed().length < MAX_SUPPRESSED) {
            thrown.addSuppressed(t);
        }
    }

    synchronized void cancel(UcpRequest request) {
        if (request.engine != this) {
            throw new UcxException("The request is another worker's; cancel it there");
        }
        if (request.handle != 0 && !closed) {
            Native.cancel(handle, request.handle);
            dispatchEvents();
        }
    }

    synchronized void setHandler(int id, UcpAmRecvCallback callback) {
        require(UcpConstants.UCP_FEATURE_AM, "requestAmFeature");
        if (Checks.messageId(id) >= handlers.length) {
            handlers = Arrays.copyOf(handlers, Integer.highestOneBit(id | 1) * 2);
        }
        ByteBuffer route = callback == null ? null : ByteBuffer.allocateDirect(Native.ROUTE_SIZE);
        Checks.succeeded(Native.setHandler(openHandle(), id, route), "set the handler");
        handlers[id] = callback == null ? null : new Handler(callback, route);
    }

    @Override
    public int onMessage(int id, long header, long headerLength, long data, long length,
                         long attributes, long replyEndpoint) {
        UcpAmData outer = currentData;
        UcpAmData message = new UcpAmData(this, data, length, attributes);
        int status = STATUS.UCS_OK;
        handlerDepth++;
        try {
            // A callback below may close the reply endpoint, so find its object while it is open.
            UcpEndpoint reply = replyEndpoint == 0 ? null : endpoints.get(replyEndpoint);
            boolean open = reply != null && !reply.isClosed();
            // What ended before this message arrived is reported before it.
            dispatchEvents();
            if (!open && replyEndpoint != 0) {
                reply = endpoints.computeIfAbsent(replyEndpoint, ep -> new UcpEndpoint(this, ep));
            }
            currentData = message;
            if (!closed && handlers[id] != null) {
                status = handlers[id].callback.onReceive(header, headerLength, message, reply);
            }
        } catch (Throwable t) {
            remember(t);
            status = STATUS.UCS_ERR_REJECTED;
        } finally {
            handlerDepth--;
            currentData = outer;
        }
        return settle(message, status);
    }

    /** The library's answer follows from what became of the data, whatever the handler says. */
    private int settle(UcpAmData message, int status) {
        message.inHandler = false;
        if (message.state == UcpAmData.State.RECEIVED) {
            return STATUS.UCS_INPROGRESS;
        }
        if (message.state == UcpAmData.State.HELD && status == STATUS.UCS_INPROGRESS) {
            keptData.put(message.getDataHandle(), message);
            return status;
        }
        message.state = UcpAmData.State.RELEASED;
        return status < 0 && status > STATUS.UCS_ERR_LAST ? status : STATUS.UCS_OK;
    }

    /** The message that has this handle and is still held, or null. */
    UcpAmData findData(long dataHandle) {
        return currentData != null && currentData.getDataHandle() == dataHandle
            ? currentData : keptData.get(dataHandle);
    }

    synchronized int eventFd() {
        require(UcpConstants.UCP_FEATURE_WAKEUP, "requestWakeupFeature");
        long worker = openHandle();
        return foreignEventFd >= 0 ? foreignEventFd
            : (int) Checks.succeeded(Native.workerEventFd(worker), "get the event descriptor");
    }

    /** Returns false if there is something to progress. */
    synchronized boolean arm() {
        require(UcpConstants.UCP_FEATURE_WAKEUP, "requestWakeupFeature");
        int status = Native.workerArm(openHandle());
        if (status != STATUS.UCS_ERR_BUSY) {
            Checks.succeeded(status, "arm the worker");
        }
        return status == STATUS.UCS_OK && mailbox(Native.MAILBOX_WAITING) == 0 && thrown == null;
    }

    void waitForEvents() {
        int fd;
        synchronized (this) {
            fd = eventFd();
            if (!arm()) {
                return;
            }
            sleeper.prepare();
        }
        sleeper.sleep(fd);
    }

    /** From inside a handler this only refuses further use; progress ends the job on return. */
    synchronized void close() {
        closed = true;
        if (handlerDepth > 0 || destroying) {
            return;
        }
        destroying = true;
        Throwable thrownBefore = thrown;
        sleeper.close();
        new ArrayList<>(listeners.values()).forEach(UcpListener::close);
        new ArrayList<>(keptData.values()).forEach(UcpAmData::release);
        new ArrayList<>(endpoints.values()).forEach(UcpEndpoint::abandon);
        advance();
        new ArrayList<>(keys).forEach(UcpRemoteKey::destroy);
        Native.workerDestroy(handle);
        handle = 0;
        for (UcpRequest request : pending.removeAll()) {
            try {
                complete(request, STATUS.UCS_ERR_CANCELED);
            } catch (Throwable t) {
                remember(t);
            }
        }
        // A callback that does not expect cancellation must not make closing fail.
        thrown = thrownBefore;
        handlers = new Handler[0];
        endpoints.clear();
        synchronized (context.lock) {
            context.workers.remove(this);
        }
        context.destroyIfUnused();
    }
}
