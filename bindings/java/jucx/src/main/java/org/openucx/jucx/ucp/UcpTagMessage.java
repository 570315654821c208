package org.openucx.jucx.ucp;

import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxNativeStruct;

/** A message that {@link UcpWorker#tagProbeNonBlocking} found. */
public class UcpTagMessage extends UcxNativeStruct {
    private final Engine engine;
    private final long length;
    private final long senderTag;
    private long handle;

    /** The handle is 0 if the probe left the message in the queue. */
    UcpTagMessage(Engine engine, long handle, long length, long senderTag) {
        this.engine = engine;
        this.handle = handle;
        this.length = length;
        this.senderTag = senderTag;
        setNativeId(handle);
    }

    public long getRecvLength() {
        return length;
    }

    public long getSenderTag() {
        return senderTag;
    }

    long handleFor(Engine user) {
        if (user != engine || handle == 0) {
            throw new UcxException("This message cannot be received. Probe with remove=true, and"
                + " receive the result once, on the same worker");
        }
        return handle;
    }

    void consume() {
        handle = 0;
        setNativeId(null);
    }
}
