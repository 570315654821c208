package org.openucx.jucx.ucp;

/** Takes the active messages of one id. It runs inside progress, and may not call progress. */
public interface UcpAmRecvCallback {
    /**
     * Takes one whole message.
     *
     * @param headerAddress valid until this method returns
     * @param replyEp leads to the sender if it asked for that, and is otherwise null
     * @return {@code UCS_OK} when done with the data; {@code UCS_INPROGRESS} to keep it until
     *     {@link UcpAmData#receive} or {@link UcpAmData#close}; or an error, which drops it and
     *     fails a rendezvous at the sender
     */
    int onReceive(long headerAddress, long headerSize, UcpAmData amData, UcpEndpoint replyEp);
}
