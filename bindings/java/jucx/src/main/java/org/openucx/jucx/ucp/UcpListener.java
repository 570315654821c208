package org.openucx.jucx.ucp;

import java.io.Closeable;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.Set;
import org.laneway.jni.Native;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxNativeStruct;

/** Waits for clients at a socket address. */
public class UcpListener extends UcxNativeStruct implements Closeable {
    final Engine engine;
    final long handle;
    final Set<UcpConnectionRequest> unanswered = new HashSet<>();
    private final ByteBuffer route = ByteBuffer.allocateDirect(Native.ROUTE_SIZE);
    private final UcpListenerConnectionHandler handler;
    private final InetSocketAddress address;
    private final long id;
    private boolean closing;

    /** Fails with {@code UCS_ERR_BUSY} if the address is in use. */
    @SuppressWarnings("this-escape")
    public UcpListener(UcpWorker worker, UcpListenerParams params) {
        engine = worker.engine;
        handler = params.connectionHandler;
        if (params.getSockAddr() == null || handler == null) {
            throw new UcxException("A listener needs setSockAddr and setConnectionHandler");
        }
        byte[] wanted = SocketAddresses.encode(params.getSockAddr());
        synchronized (engine) {
            id = engine.newId();
            handle = Checks.succeeded(Native.listenerCreate(engine.openHandle(), wanted, route, id),
                                      "listen at " + params.getSockAddr());
            address = SocketAddresses.decode(Native.listenerAddress(handle));
            engine.listeners.put(id, this);
            setNativeId(handle);
        }
    }

    /** Where it listens, with the port that it took. */
    public InetSocketAddress getAddress() {
        return address;
    }

    /** Rejects the clients that have had no answer. Accepted endpoints stay open. */
    @Override
    public void close() {
        synchronized (engine) {
            closing = true;
            // The queue may hold requests for this listener, which only it can reject.
            engine.dispatchEvents();
            if (engine.listeners.remove(id) != null) {
                new ArrayList<>(unanswered).forEach(UcpConnectionRequest::reject);
                Native.listenerDestroy(handle);
                setNativeId(null);
            }
        }
    }

    void onConnection(long requestHandle) {
        UcpConnectionRequest request = new UcpConnectionRequest(this, requestHandle);
        unanswered.add(request);
        if (!closing) {
            handler.onConnectionRequest(request);
        }
    }
}
