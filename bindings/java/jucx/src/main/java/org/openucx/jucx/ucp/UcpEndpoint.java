package org.openucx.jucx.ucp;

import java.io.Closeable;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.util.Objects;
import java.util.concurrent.TimeUnit;
import java.util.stream.Stream;
import org.laneway.jni.Native;
import org.laneway.jni.Segments;
import org.openucx.jucx.UcxCallback;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxNativeStruct;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

/**
 * A connection from one worker to another.
 *
 * <p>An operation on a {@link ByteBuffer} uses its remaining bytes, leaves its position alone, and
 * keeps it reachable. The buffer must be direct. Memory given by address may be a device's, and the
 * caller keeps it valid until the operation ends. Callbacks and parameters may be null. An
 * operation that has no callback and fails at once throws.
 */
public class UcpEndpoint extends UcxNativeStruct implements Closeable {
    private static final long CLOSE_WAIT_NANOS = TimeUnit.SECONDS.toNanos(2);
    /** Makes the failure of an operation without a request come out of progress. */
    private static final UcxCallback THROW_ON_ERROR = new UcxCallback();

    final Engine engine;
    private final long handle;
    private final String description;
    /** The library made it, to lead back to the sender of an active message. */
    private final boolean forReplies;
    /** A later {@code newEndpoint} may take a reply endpoint over. The two then close as one. */
    private UcpEndpoint alias;
    private UcpEndpointErrorHandler errorHandler;
    /** Read by the JNI layer until the close has ended. */
    private ByteBuffer route;
    private long id;
    private InetSocketAddress localAddress;
    private InetSocketAddress remoteAddress;
    private boolean closed;
    private UcpRequest closeRequest;

    /** See {@link UcpWorker#newEndpoint}. */
    @SuppressWarnings("this-escape")
    public UcpEndpoint(UcpWorker worker, UcpEndpointParams params) {
        UcpConnectionRequest client = params.connectionRequest;
        if (Stream.of(params.ucpAddress, params.socketAddress, client).filter(Objects::nonNull)
                .count() != 1) {
            throw new UcxException("An endpoint needs exactly one of setUcpAddress,"
                + " setSocketAddress and setConnectionRequest");
        }
        engine = worker.engine;
        description = params.toString();
        forReplies = false;
        errorHandler = params.errorHandler;
        route = errorHandler == null ? null : ByteBuffer.allocateDirect(Native.ROUTE_SIZE);
        remoteAddress = client == null ? params.socketAddress : client.getClientAddress();
        ByteBuffer address = params.ucpAddress == null ? null : Checks.padded(params.ucpAddress);
        byte[] remote = SocketAddresses.encode(params.socketAddress);
        byte[] local = SocketAddresses.encode(params.localSocketAddress);
        // A request is its listener's, which may be on another worker.
        synchronized (client == null ? engine : client.listener.engine) {
            synchronized (engine) {
                id = engine.newId();
                handle = Checks.succeeded(
                    Native.endpointCreate(engine.openHandle(), address, remote, local,
                                          client == null ? 0 : client.consume(), params.flags,
                                          params.peerErrors, params.name, route, id),
                    "make an endpoint (" + description + ")");
                setNativeId(handle);
                UcpEndpoint earlier = engine.endpoints.put(handle, this);
                if (earlier != null && !earlier.closed) {
                    alias = earlier;
                    earlier.alias = this;
                }
                if (errorHandler != null) {
                    engine.watchedEndpoints.put(id, this);
                }
            }
        }
    }

    UcpEndpoint(Engine engine, long handle) {
        this.engine = engine;
        this.handle = handle;
        description = "for replies";
        forReplies = true;
        setNativeId(handle);
    }

    @Override
    public String toString() {
        return "UcpEndpoint(" + description + ")";
    }

    /**
     * {@link #closeNonBlockingFlush}, and progress until that ends. After two seconds, or at once
     * inside an active-message handler, the rest is left to later progress.
     */
    @Override
    public void close() {
        UcpRequest request;
        synchronized (engine) {
            if (closed) {
                return;
            }
            request = closeNonBlockingFlush();
        }
        long start = System.nanoTime();
        while (!request.isCompleted() && System.nanoTime() - start < CLOSE_WAIT_NANOS
               && engine.tryProgress()) {
            Thread.yield();
        }
    }

    /** This side's socket address, or null unless the endpoint is connected through a listener. */
    public InetSocketAddress getLocalAddress() {
        synchronized (engine) {
            if (localAddress == null && remoteAddress != null && !closed) {
                localAddress = SocketAddresses.decode(Native.endpointAddress(handle));
            }
            return localAddress;
        }
    }

    /** The peer's socket address, or null unless the endpoint was made through a listener. */
    public InetSocketAddress getRemoteAddress() {
        return remoteAddress;
    }

    /** Makes a key from what the peer's {@link UcpMemory#getRemoteKeyBuffer} gave. */
    public UcpRemoteKey unpackRemoteKey(ByteBuffer rkeyBuffer) {
        ByteBuffer packed = Checks.padded(rkeyBuffer);
        synchronized (engine) {
            engine.openHandle();
            UcpRemoteKey key = new UcpRemoteKey(this,
                Checks.succeeded(Native.keyUnpack(openHandle(), packed), "unpack the remote key"));
            engine.keys.add(key);
            return key;
        }
    }

    /**
     * Writes to the peer's memory. It ends when the source is free; a flush says that it has
     * arrived.
     */
    public UcpRequest putNonBlocking(ByteBuffer src, long remoteAddress, UcpRemoteKey remoteKey,
                                     UcxCallback callback) {
        return engine.post(remote(Native.OP_PUT, remoteAddress, remoteKey, callback).from(src));
    }

    public UcpRequest putNonBlocking(long localAddress, long size, long remoteAddress,
                                     UcpRemoteKey remoteKey, UcxCallback callback,
                                     UcpRequestParams params) {
        UcpRequest request = remote(Native.OP_PUT, remoteAddress, remoteKey, callback);
        return engine.post(request.at(localAddress, size).with(params));
    }

    public UcpRequest putNonBlocking(long localAddress, long size, long remoteAddress,
                                     UcpRemoteKey remoteKey, UcxCallback callback, int memoryType) {
        return putNonBlocking(localAddress, size, remoteAddress, remoteKey, callback,
            UcpRequestParams.of(memoryType));
    }

    public UcpRequest putNonBlocking(long localAddress, long size, long remoteAddress,
                                     UcpRemoteKey remoteKey, UcxCallback callback) {
        return putNonBlocking(localAddress, size, remoteAddress, remoteKey, callback, null);
    }

    /** A put whose end only a flush reports. A failure is thrown here or by progress. */
    public void putNonBlockingImplicit(ByteBuffer src, long remoteAddress, UcpRemoteKey remoteKey) {
        putNonBlocking(src, remoteAddress, remoteKey, THROW_ON_ERROR);
    }

    public void putNonBlockingImplicit(long localAddress, long size, long remoteAddress,
                                       UcpRemoteKey remoteKey) {
        putNonBlocking(localAddress, size, remoteAddress, remoteKey, THROW_ON_ERROR);
    }

    /** Reads the peer's memory. */
    public UcpRequest getNonBlocking(long remoteAddress, UcpRemoteKey remoteKey, ByteBuffer dst,
                                     UcxCallback callback) {
        return engine.post(remote(Native.OP_GET, remoteAddress, remoteKey, callback).into(dst));
    }

    public UcpRequest getNonBlocking(long remoteAddress, UcpRemoteKey remoteKey, long localAddress,
                                     long size, UcxCallback callback, UcpRequestParams params) {
        UcpRequest request = remote(Native.OP_GET, remoteAddress, remoteKey, callback);
        return engine.post(request.at(localAddress, size).with(params));
    }

    public UcpRequest getNonBlocking(long remoteAddress, UcpRemoteKey remoteKey, long localAddress,
                                     long size, UcxCallback callback, int memoryType) {
        return getNonBlocking(remoteAddress, remoteKey, localAddress, size, callback,
            UcpRequestParams.of(memoryType));
    }

    public UcpRequest getNonBlocking(long remoteAddress, UcpRemoteKey remoteKey, long localAddress,
                                     long size, UcxCallback callback) {
        return getNonBlocking(remoteAddress, remoteKey, localAddress, size, callback, null);
    }

    /** A get whose end only a flush reports. A failure is thrown here or by progress. */
    public void getNonBlockingImplicit(long remoteAddress, UcpRemoteKey remoteKey, ByteBuffer dst) {
        getNonBlocking(remoteAddress, remoteKey, dst, THROW_ON_ERROR);
    }

    public void getNonBlockingImplicit(long remoteAddress, UcpRemoteKey remoteKey,
                                       long localAddress, long size) {
        getNonBlocking(remoteAddress, remoteKey, localAddress, size, THROW_ON_ERROR);
    }

    /** Sends a message. It ends when the buffer is free, which may be before it is received. */
    public UcpRequest sendTaggedNonBlocking(ByteBuffer sendBuffer, long tag, UcxCallback callback) {
        return engine.post(tagged(tag, callback).from(sendBuffer));
    }

    /** Sends with tag 0. */
    public UcpRequest sendTaggedNonBlocking(ByteBuffer sendBuffer, UcxCallback callback) {
        return sendTaggedNonBlocking(sendBuffer, 0, callback);
    }

    public UcpRequest sendTaggedNonBlocking(long localAddress, long size, long tag,
                                            UcxCallback callback, UcpRequestParams params) {
        return engine.post(tagged(tag, callback).at(localAddress, size).with(params));
    }

    public UcpRequest sendTaggedNonBlocking(long localAddress, long size, long tag,
                                            UcxCallback callback, int memoryType) {
        return sendTaggedNonBlocking(localAddress, size, tag, callback,
            UcpRequestParams.of(memoryType));
    }

    public UcpRequest sendTaggedNonBlocking(long localAddress, long size, long tag,
                                            UcxCallback callback) {
        return sendTaggedNonBlocking(localAddress, size, tag, callback, null);
    }

    /** Gathers one message from several ranges. */
    public UcpRequest sendTaggedNonBlocking(long[] localAddresses, long[] sizes, long tag,
                                            UcxCallback callback, UcpRequestParams params) {
        return engine.post(tagged(tag, callback).at(localAddresses, sizes).with(params));
    }

    public UcpRequest sendTaggedNonBlocking(long[] localAddresses, long[] sizes, long tag,
                                            UcxCallback callback, int memoryType) {
        return sendTaggedNonBlocking(localAddresses, sizes, tag, callback,
            UcpRequestParams.of(memoryType));
    }

    public UcpRequest sendTaggedNonBlocking(long[] localAddresses, long[] sizes, long tag,
                                            UcxCallback callback) {
        return sendTaggedNonBlocking(localAddresses, sizes, tag, callback, null);
    }

    /** Appends bytes to the endpoint's stream. */
    public UcpRequest sendStreamNonBlocking(ByteBuffer buffer, UcxCallback callback) {
        return engine.post(stream(Native.OP_STREAM_SEND, callback).from(buffer));
    }

    public UcpRequest sendStreamNonBlocking(long localAddress, long size, UcxCallback callback,
                                            UcpRequestParams params) {
        UcpRequest request = stream(Native.OP_STREAM_SEND, callback);
        return engine.post(request.at(localAddress, size).with(params));
    }

    public UcpRequest sendStreamNonBlocking(long localAddress, long size, UcxCallback callback,
                                            int memoryType) {
        return sendStreamNonBlocking(localAddress, size, callback, UcpRequestParams.of(memoryType));
    }

    public UcpRequest sendStreamNonBlocking(long localAddress, long size, UcxCallback callback) {
        return sendStreamNonBlocking(localAddress, size, callback, null);
    }

    public UcpRequest sendStreamNonBlocking(long[] localAddresses, long[] sizes,
                                            UcxCallback callback, UcpRequestParams params) {
        UcpRequest request = stream(Native.OP_STREAM_SEND, callback);
        return engine.post(request.at(localAddresses, sizes).with(params));
    }

    public UcpRequest sendStreamNonBlocking(long[] localAddresses, long[] sizes,
                                            UcxCallback callback, int memoryType) {
        return sendStreamNonBlocking(localAddresses, sizes, callback,
            UcpRequestParams.of(memoryType));
    }

    public UcpRequest sendStreamNonBlocking(long[] localAddresses, long[] sizes,
                                            UcxCallback callback) {
        return sendStreamNonBlocking(localAddresses, sizes, callback, null);
    }

    /**
     * Takes the next bytes of the peer's stream: at least one, or with {@link
     * UcpConstants#UCP_STREAM_RECV_FLAG_WAITALL} all that fit.
     */
    public UcpRequest recvStreamNonBlocking(ByteBuffer buffer, long flags, UcxCallback callback) {
        return engine.post(stream(Native.OP_STREAM_RECEIVE, callback).flags(flags).into(buffer));
    }

    public UcpRequest recvStreamNonBlocking(long localAddress, long size, long flags,
                                            UcxCallback callback, UcpRequestParams params) {
        UcpRequest request = stream(Native.OP_STREAM_RECEIVE, callback).flags(flags);
        return engine.post(request.at(localAddress, size).with(params));
    }

    public UcpRequest recvStreamNonBlocking(long localAddress, long size, long flags,
                                            UcxCallback callback, int memoryType) {
        return recvStreamNonBlocking(localAddress, size, flags, callback,
            UcpRequestParams.of(memoryType));
    }

    public UcpRequest recvStreamNonBlocking(long localAddress, long size, long flags,
                                            UcxCallback callback) {
        return recvStreamNonBlocking(localAddress, size, flags, callback, null);
    }

    public UcpRequest recvStreamNonBlocking(long[] localAddresses, long[] sizes, long flags,
                                            UcxCallback callback, UcpRequestParams params) {
        UcpRequest request = stream(Native.OP_STREAM_RECEIVE, callback).flags(flags);
        return engine.post(request.at(localAddresses, sizes).with(params));
    }

    public UcpRequest recvStreamNonBlocking(long[] localAddresses, long[] sizes, long flags,
                                            UcxCallback callback, int memoryType) {
        return recvStreamNonBlocking(localAddresses, sizes, flags, callback,
            UcpRequestParams.of(memoryType));
    }

    public UcpRequest recvStreamNonBlocking(long[] localAddresses, long[] sizes, long flags,
                                            UcxCallback callback) {
        return recvStreamNonBlocking(localAddresses, sizes, flags, callback, null);
    }

    /**
     * Runs the peer's handler of that id. The header is in host memory, and is copied by this call.
     * The flags are the {@code UCP_AM_SEND_FLAG} values of {@link UcpConstants}.
     */
    public UcpRequest sendAmNonBlocking(int activeMessageId, long headerAddress, long headerLength,
                                        long dataAddress, long dataLength, long flags,
                                        UcxCallback callback, UcpRequestParams params) {
        UcpRequest request = activeMessage(activeMessageId, headerAddress, headerLength, flags,
                                           callback);
        return engine.post(request.at(dataAddress, dataLength).with(params));
    }

    public UcpRequest sendAmNonBlocking(int activeMessageId, long headerAddress, long headerLength,
                                        long dataAddress, long dataLength, long flags,
                                        UcxCallback callback, int memoryType) {
        return sendAmNonBlocking(activeMessageId, headerAddress, headerLength, dataAddress,
            dataLength, flags, callback, UcpRequestParams.of(memoryType));
    }

    public UcpRequest sendAmNonBlocking(int activeMessageId, long headerAddress, long headerLength,
                                        long dataAddress, long dataLength, long flags,
                                        UcxCallback callback) {
        return sendAmNonBlocking(activeMessageId, headerAddress, headerLength, dataAddress,
            dataLength, flags, callback, null);
    }

    /** For Laneway's shuffle, and free to change: an active message with parts of files. */
    public UcpRequest sendAmSegments(int activeMessageId, long headerAddress, long headerLength,
                                     Segments data, long flags, UcxCallback callback,
                                     UcpRequestParams params) {
        UcpRequest request = activeMessage(activeMessageId, headerAddress, headerLength, flags,
                                           callback);
        return engine.post(request.from(data).with(params));
    }

    /** {@link #takesFiles(boolean)} for a peer that can open this process's files. */
    public boolean takesFiles() {
        return takesFiles(true);
    }

    /**
     * For Laneway's shuffle, and free to change: whether {@link #sendAmSegments} saves a copy on
     * this endpoint's lane. Over shared memory the peer has to open the files through /proc.
     */
    public boolean takesFiles(boolean peerOpensFiles) {
        synchronized (engine) {
            return !closed && Native.endpointTakesFiles(handle, peerOpensFiles);
        }
    }

    /** Ends when the endpoint's earlier puts and gets have ended at both sides. */
    public UcpRequest flushNonBlocking(UcxCallback callback) {
        return engine.post(request(Native.OP_ENDPOINT_FLUSH, callback));
    }

    /** Closes now. Pending operations end with {@code UCS_ERR_CANCELED}. */
    public UcpRequest closeNonBlockingForce() {
        return closeWith(UcpConstants.UCP_EP_CLOSE_FLAG_FORCE);
    }

    /** Closes once pending operations have ended. Closing again gives the same request. */
    public UcpRequest closeNonBlockingFlush() {
        return closeWith(0);
    }

    private UcpRequest activeMessage(int id, long headerAddress, long headerLength, long flags,
                                     UcxCallback callback) {
        engine.require(UcpConstants.UCP_FEATURE_AM, "requestAmFeature");
        Checks.range(headerAddress, headerLength);
        UcpRequest request = request(Native.OP_AM_SEND, callback);
        request.third = Checks.messageId(id);
        return request.flags(flags | UcpConstants.UCP_AM_SEND_FLAG_COPY_HEADER)
            .arguments(headerAddress, headerLength);
    }

    long openHandle() {
        if (closed) {
            throw Checks.closed("endpoint");
        }
        return handle;
    }

    boolean isClosed() {
        return closed;
    }

    void onError(int status) throws Exception {
        errorHandler.onError(this, status, Native.statusText(status));
    }

    /** The worker is closing. It disposes of the endpoints that the library made by itself. */
    void abandon() {
        if (forReplies) {
            markClosed();
        } else {
            closeNonBlockingForce();
        }
    }

    /** The library has finished with the handle. */
    void forget() {
        engine.endpoints.remove(handle, this);
        route = null;
    }

    private void markClosed() {
        closed = true;
        setNativeId(null);
        engine.watchedEndpoints.remove(id);
        if (alias != null && !alias.closed) {
            alias.markClosed();
        }
    }

    private UcpRequest closeWith(int flags) {
        synchronized (engine) {
            if (!closed && forReplies && alias != null) {
                return alias.closeWith(flags);
            }
            if (!closed) {
                markClosed();
                closeRequest = engine.closeEndpoint(this, handle, flags);
            } else if (closeRequest == null) {
                closeRequest = new UcpRequest(Native.OP_ENDPOINT_CLOSE, null);
                closeRequest.setStatus(STATUS.UCS_OK);
            }
            return closeRequest;
        }
    }

    private UcpRequest request(int operation, UcxCallback callback) {
        UcpRequest request = new UcpRequest(operation, callback);
        request.endpoint = this;
        return request;
    }

    private UcpRequest tagged(long tag, UcxCallback callback) {
        engine.require(UcpConstants.UCP_FEATURE_TAG, "requestTagFeature");
        return request(Native.OP_TAG_SEND, callback).arguments(tag, 0);
    }

    private UcpRequest stream(int operation, UcxCallback callback) {
        engine.require(UcpConstants.UCP_FEATURE_STREAM, "requestStreamFeature");
        return request(operation, callback);
    }

    private UcpRequest remote(int operation, long address, UcpRemoteKey key, UcxCallback callback) {
        engine.require(UcpConstants.UCP_FEATURE_RMA, "requestRmaFeature");
        UcpRequest request = request(operation, callback).arguments(address, 0);
        request.key = Objects.requireNonNull(key, "remoteKey");
        return request;
    }
}
