package org.openucx.jucx.ucp;

import org.openucx.jucx.ucs.UcsConstants.MEMORY_TYPE;

/** What is known about an operation's buffer. It is read when the operation starts. */
public class UcpRequestParams {
    int memoryType = MEMORY_TYPE.UCS_MEMORY_TYPE_UNKNOWN;
    UcpMemory memory;

    public UcpRequestParams() {}

    /** One of {@link MEMORY_TYPE}. Giving it saves detecting it. */
    public UcpRequestParams setMemoryType(int memType) {
        memoryType = Checks.memoryType(memType);
        return this;
    }

    /** A mapping that covers the buffer. Even if closed, it lasts until the operation ends. */
    public UcpRequestParams setMemoryHandle(UcpMemory memoryHandle) {
        memory = memoryHandle;
        return this;
    }

    static UcpRequestParams of(int memoryType) {
        return new UcpRequestParams().setMemoryType(memoryType);
    }
}
