package org.openucx.jucx.ucp;

import java.io.Closeable;
import java.nio.ByteBuffer;
import java.util.Objects;
import org.laneway.jni.Native;
import org.openucx.jucx.UcxCallback;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxNativeStruct;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

/**
 * A queue of operations, which advance while {@link #progress} is called. Any thread may use a
 * worker and what belongs to it. Calls take turns on one lock, and callbacks run under it.
 *
 * <p>Operations take buffers and callbacks as {@link UcpEndpoint} describes.
 */
public class UcpWorker extends UcxNativeStruct implements Closeable {
    final Engine engine;

    public UcpWorker(UcpContext context, UcpWorkerParams params) {
        engine = new Engine(context, params);
    }

    @Override
    public Long getNativeId() {
        synchronized (engine) {
            return engine.closed ? null : engine.handle;
        }
    }

    /** Connects to a peer without waiting for it. The endpoint takes operations at once. */
    public UcpEndpoint newEndpoint(UcpEndpointParams params) {
        return new UcpEndpoint(this, params);
    }

    public UcpListener newListener(UcpListenerParams params) {
        return new UcpListener(this, params);
    }

    /**
     * Closes the worker's endpoints, listeners, keys and kept messages too. Pending operations end
     * with {@code UCS_ERR_CANCELED}, and what their callbacks throw is dropped.
     */
    @Override
    public void close() {
        engine.close();
    }

    /** The longest header of an active message. */
    public long getMaxAmHeaderSize() {
        synchronized (engine) {
            return Checks.succeeded(Native.workerMaxAmHeader(engine.openHandle()),
                                    "query the worker");
        }
    }

    /** The flags change nothing: messages always come whole, and may always be kept. */
    public void setAmRecvHandler(int amId, UcpAmRecvCallback callback, long flags) {
        setAmRecvHandler(amId, callback);
    }

    /** Sets or replaces the handler of an id from 0 to 65535. A null handler removes it. */
    public void setAmRecvHandler(int amId, UcpAmRecvCallback callback) {
        engine.setHandler(amId, callback);
    }

    public void removeAmRecvHandler(int amId) {
        engine.setHandler(amId, null);
    }

    /** {@link UcpAmData#close}, given {@link UcpAmData#getDataHandle}. */
    public void amDataRelease(long address) {
        synchronized (engine) {
            UcpAmData data = engine.findData(address);
            if (data != null) {
                data.release();
            }
        }
    }

    /** {@link UcpAmData#receive}, given {@link UcpAmData#getDataHandle}. */
    public UcpRequest recvAmDataNonBlocking(long dataDesc, long address, long size,
                                            UcxCallback callback, UcpRequestParams params) {
        synchronized (engine) {
            UcpAmData data = engine.findData(dataDesc);
            if (data == null) {
                throw new UcxException("This worker holds no message with that handle. To keep one"
                    + " past its handler, return UCS_INPROGRESS from that");
            }
            return data.receive(address, size, callback, params);
        }
    }

    public UcpRequest recvAmDataNonBlocking(long dataDesc, long address, long size,
                                            UcxCallback callback, int memoryType) {
        return recvAmDataNonBlocking(dataDesc, address, size, callback,
                                     UcpRequestParams.of(memoryType));
    }

    /**
     * Moves data and runs callbacks, without blocking.
     *
     * @return 0 if nothing happened
     * @throws Exception the first that a callback threw, after the others have run too
     */
    public int progress() throws Exception {
        return engine.progress();
    }

    /** Calls {@link #progress} until the request has ended, well or not. */
    public void progressRequest(UcpRequest request) throws Exception {
        while (!request.isCompleted()) {
            progress();
        }
    }

    /** Ends when the earlier puts and gets of all endpoints have ended at both sides. */
    public UcpRequest flushNonBlocking(UcxCallback callback) {
        return engine.post(new UcpRequest(Native.OP_WORKER_FLUSH, callback));
    }

    /**
     * Sleeps until there may be something to progress, a signal comes or the worker is closed. Call
     * {@link #progress} until it returns 0 first. Other threads can use the worker meanwhile.
     */
    public void waitForEvents() {
        engine.waitForEvents();
    }

    /** Ends a sleep, or prevents the next. It does not wait for the worker's lock. */
    public void signal() {
        engine.require(UcpConstants.UCP_FEATURE_WAKEUP, "requestWakeupFeature");
        engine.sleeper.signal();
    }

    /**
     * Makes the next event show on {@link #getEventFD}.
     *
     * @throws UcxException with {@code UCS_ERR_BUSY} if events wait: progress, and arm again
     */
    public void arm() {
        if (!engine.arm()) {
            throw new UcxException("The worker has events; call progress, then arm it again",
                                   STATUS.UCS_ERR_BUSY);
        }
    }

    /** A descriptor to poll after {@link #arm}. Do not read or close it. */
    public int getEventFD() {
        return engine.eventFd();
    }

    /** Receives the oldest message whose tag equals {@code tag} in the bits of the mask. */
    public UcpRequest recvTaggedNonBlocking(ByteBuffer recvBuffer, long tag, long tagMask,
                                            UcxCallback callback) {
        return engine.post(tagged(tag, tagMask, callback).into(recvBuffer));
    }

    /** Receives a message with any tag. */
    public UcpRequest recvTaggedNonBlocking(ByteBuffer recvBuffer, UcxCallback callback) {
        return recvTaggedNonBlocking(recvBuffer, 0, 0, callback);
    }

    /** Receives at a host or device address. */
    public UcpRequest recvTaggedNonBlocking(long localAddress, long size, long tag, long tagMask,
                                            UcxCallback callback, UcpRequestParams params) {
        return engine.post(tagged(tag, tagMask, callback).at(localAddress, size).with(params));
    }

    public UcpRequest recvTaggedNonBlocking(long localAddress, long size, long tag, long tagMask,
                                            UcxCallback callback, int memoryType) {
        return recvTaggedNonBlocking(localAddress, size, tag, tagMask, callback,
            UcpRequestParams.of(memoryType));
    }

    public UcpRequest recvTaggedNonBlocking(long localAddress, long size, long tag, long tagMask,
                                            UcxCallback callback) {
        return recvTaggedNonBlocking(localAddress, size, tag, tagMask, callback, null);
    }

    /** Scatters one message over several ranges. */
    public UcpRequest recvTaggedNonBlocking(long[] localAddresses, long[] sizes, long tag,
                                            long tagMask, UcxCallback callback,
                                            UcpRequestParams params) {
        return engine.post(tagged(tag, tagMask, callback).at(localAddresses, sizes).with(params));
    }

    public UcpRequest recvTaggedNonBlocking(long[] localAddresses, long[] sizes, long tag,
                                            long tagMask, UcxCallback callback, int memoryType) {
        return recvTaggedNonBlocking(localAddresses, sizes, tag, tagMask, callback,
            UcpRequestParams.of(memoryType));
    }

    public UcpRequest recvTaggedNonBlocking(long[] localAddresses, long[] sizes, long tag,
                                            long tagMask, UcxCallback callback) {
        return recvTaggedNonBlocking(localAddresses, sizes, tag, tagMask, callback, null);
    }

    /**
     * Looks for a message that no receive has matched. It makes no progress.
     *
     * @param remove reserves the message for {@link #recvTaggedMessageNonBlocking}
     * @return null if there is none
     */
    public UcpTagMessage tagProbeNonBlocking(long tag, long tagMask, boolean remove) {
        engine.require(UcpConstants.UCP_FEATURE_TAG, "requestTagFeature");
        synchronized (engine) {
            long message = Native.probe(engine.openHandle(), tag, tagMask, remove);
            return message == 0 ? null
                : new UcpTagMessage(engine, remove ? message : 0,
                                    engine.mailbox(Native.MAILBOX_FIRST),
                                    engine.mailbox(Native.MAILBOX_SECOND));
        }
    }

    /** Receives a message that a probe removed. */
    public UcpRequest recvTaggedMessageNonBlocking(long address, long size, UcpTagMessage message,
                                                   UcxCallback callback, UcpRequestParams params) {
        UcpRequest request = new UcpRequest(Native.OP_MESSAGE_RECEIVE, callback);
        return receive(message, request.at(address, size).with(params));
    }

    public UcpRequest recvTaggedMessageNonBlocking(long address, long size, UcpTagMessage message,
                                                   UcxCallback callback, int memoryType) {
        return recvTaggedMessageNonBlocking(address, size, message, callback,
            UcpRequestParams.of(memoryType));
    }

    public UcpRequest recvTaggedMessageNonBlocking(long address, long size, UcpTagMessage message,
                                                   UcxCallback callback) {
        return recvTaggedMessageNonBlocking(address, size, message, callback, null);
    }

    public UcpRequest recvTaggedMessageNonBlocking(ByteBuffer buffer, UcpTagMessage message,
                                                   UcxCallback callback) {
        return receive(message, new UcpRequest(Native.OP_MESSAGE_RECEIVE, callback).into(buffer));
    }

    /** Ends a receive that has not matched yet with {@code UCS_ERR_CANCELED}. Others go on. */
    public void cancelRequest(UcpRequest request) {
        engine.cancel(request);
    }

    /** A new direct buffer for a peer's {@link UcpEndpointParams#setUcpAddress}. */
    public ByteBuffer getAddress() {
        synchronized (engine) {
            byte[] address = Native.workerAddress(engine.openHandle());
            Checks.succeeded(engine.mailbox(Native.MAILBOX_STATUS), "get the worker's address");
            return Checks.direct(address);
        }
    }

    private UcpRequest tagged(long tag, long tagMask, UcxCallback callback) {
        engine.require(UcpConstants.UCP_FEATURE_TAG, "requestTagFeature");
        return new UcpRequest(Native.OP_TAG_RECEIVE, callback).arguments(tag, tagMask);
    }

    private UcpRequest receive(UcpTagMessage message, UcpRequest request) {
        request.message = Objects.requireNonNull(message, "message");
        synchronized (engine) {
            return engine.post(request.arguments(message.handleFor(engine), 0));
        }
    }
}
