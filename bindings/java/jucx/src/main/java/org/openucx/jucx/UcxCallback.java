package org.openucx.jucx;

import org.openucx.jucx.ucp.UcpRequest;

/**
 * Learns how an operation ended. Exactly one of the methods runs, once: inside the call that starts
 * the operation if it ends at once, and otherwise later, usually during progress.
 */
public class UcxCallback {
    public UcxCallback() {}

    public void onSuccess(UcpRequest request) {}

    /** Throws unless overridden, so that no failure goes unseen. */
    public void onError(int ucsStatus, String errorMsg) {
        throw new UcxException(errorMsg, ucsStatus);
    }
}
