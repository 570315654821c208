package org.openucx.jucx.ucp;

/** Learns of each client of a listener, during progress. */
public interface UcpListenerConnectionHandler {
    /** Answer now or later, with {@link UcpEndpointParams#setConnectionRequest} or a rejection. */
    void onConnectionRequest(UcpConnectionRequest connectionRequest);
}
