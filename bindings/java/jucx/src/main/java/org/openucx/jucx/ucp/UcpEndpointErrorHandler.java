package org.openucx.jucx.ucp;

/** Learns, during progress, that an endpoint has failed. The endpoint still has to be closed. */
public interface UcpEndpointErrorHandler {
    void onError(UcpEndpoint ep, int status, String errorMsg) throws Exception;
}
