package org.openucx.jucx.ucp;

import java.net.InetSocketAddress;
import org.openucx.jucx.UcxParams;

/** Where a listener waits and whom it tells. Both are required. */
public class UcpListenerParams extends UcxParams {
    private InetSocketAddress sockAddr;
    UcpListenerConnectionHandler connectionHandler;

    public UcpListenerParams() {}

    @Override
    public UcpListenerParams clear() {
        super.clear();
        sockAddr = null;
        connectionHandler = null;
        return this;
    }

    /** Port 0 takes any free port. */
    public UcpListenerParams setSockAddr(InetSocketAddress socketAddress) {
        sockAddr = socketAddress;
        return this;
    }

    public InetSocketAddress getSockAddr() {
        return sockAddr;
    }

    public UcpListenerParams setConnectionHandler(UcpListenerConnectionHandler handler) {
        connectionHandler = handler;
        return this;
    }
}
