package org.openucx.jucx.ucp;

import org.openucx.jucx.UcxParams;

/** How mapped memory is described to a peer: by default as a remote key. */
public class UcpMemPackParams extends UcxParams {
    long flags;

    public UcpMemPackParams() {}

    @Override
    public UcpMemPackParams clear() {
        super.clear();
        flags = 0;
        return this;
    }

    /** Packs for the peer's {@link UcpContext#importMemory}. */
    public UcpMemPackParams exported() {
        flags |= UcpConstants.UCP_MEMH_PACK_FLAG_EXPORT;
        return this;
    }
}
