package org.laneway.spark;

import java.util.function.Consumer;
import org.openucx.jucx.UcxCallback;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.ucp.UcpRequest;

/** Reports an operation's end exactly once, also if the binding refuses to start it. */
final class Completion extends UcxCallback {
    interface Listener {
        /** The failure is null after success. */
        void onEnd(UcxException failure);
    }

    private final Listener listener;
    private boolean ended;

    Completion(Listener listener) {
        this.listener = listener;
    }

    void start(Consumer<UcxCallback> operation) {
        try {
            operation.accept(this);
        } catch (UcxException e) {
            if (ended) {
                throw e;
            }
            end(e);
        }
    }

    @Override
    public void onSuccess(UcpRequest request) {
        end(null);
    }

    @Override
    public void onError(int status, String message) {
        end(new UcxException(message, status));
    }

    private void end(UcxException failure) {
        ended = true;
        listener.onEnd(failure);
    }
}
