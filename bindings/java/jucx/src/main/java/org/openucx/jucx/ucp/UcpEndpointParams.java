package org.openucx.jucx.ucp;

import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import org.openucx.jucx.UcxParams;

/** Names the peer, by exactly one of worker address, socket address and connection request. */
public class UcpEndpointParams extends UcxParams {
    ByteBuffer ucpAddress;
    InetSocketAddress socketAddress;
    InetSocketAddress localSocketAddress;
    UcpConnectionRequest connectionRequest;
    UcpEndpointErrorHandler errorHandler;
    boolean peerErrors;
    int flags;
    String name;

    public UcpEndpointParams() {}

    @Override
    public UcpEndpointParams clear() {
        super.clear();
        ucpAddress = null;
        socketAddress = null;
        localSocketAddress = null;
        connectionRequest = null;
        errorHandler = null;
        peerErrors = false;
        flags = 0;
        name = null;
        return this;
    }

    /** The remaining bytes are what the peer's {@link UcpWorker#getAddress} gave. */
    public UcpEndpointParams setUcpAddress(ByteBuffer ucpAddress) {
        this.ucpAddress = ucpAddress.duplicate();
        return this;
    }

    /** Asks that every request ends, with an error, if the peer fails. */
    public UcpEndpointParams setPeerErrorHandlingMode() {
        peerErrors = true;
        return this;
    }

    /** The address that a client binds to. */
    public UcpEndpointParams setLocalSocketAddress(InetSocketAddress socketAddress) {
        localSocketAddress = socketAddress;
        return this;
    }

    /** Connects to a {@link UcpListener}. */
    public UcpEndpointParams setSocketAddress(InetSocketAddress socketAddress) {
        this.socketAddress = socketAddress;
        return this;
    }

    /** An endpoint to its own worker pairs with a second such endpoint, not with itself. */
    public UcpEndpointParams setNoLoopbackMode() {
        flags |= UcpConstants.UCP_EP_PARAMS_FLAGS_NO_LOOPBACK;
        return this;
    }

    /** Accepts a client. */
    public UcpEndpointParams setConnectionRequest(UcpConnectionRequest connectionRequest) {
        this.connectionRequest = connectionRequest;
        return this;
    }

    public UcpEndpointParams setErrorHandler(UcpEndpointErrorHandler errorHandler) {
        this.errorHandler = errorHandler;
        return this;
    }

    /** A name for logs and reports. */
    public UcpEndpointParams setName(String name) {
        this.name = name;
        return this;
    }

    /** Shows the id of {@link UcpWorkerParams#setClientId} to the listener. */
    public UcpEndpointParams sendClientId() {
        flags |= UcpConstants.UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID;
        return this;
    }

    @Override
    public String toString() {
        Object peer = socketAddress != null ? socketAddress
            : connectionRequest != null ? connectionRequest.getClientAddress()
            : ucpAddress != null ? "a worker address" : "none";
        return (name == null ? "" : "name=" + name + ", ") + "peer=" + peer;
    }
}
