package org.openucx.jucx.ucp;

import java.util.ArrayList;
import java.util.List;
import org.openucx.jucx.UcxCallback;

/** Records every call of a callback, and keeps what a raw address points into reachable. */
final class Outcome extends UcxCallback {
    final List<Integer> statuses = new ArrayList<>();
    final Object[] kept;

    Outcome(Object... kept) {
        this.kept = kept;
    }

    @Override
    public void onSuccess(UcpRequest request) {
        statuses.add(request.getStatus());
    }

    @Override
    public void onError(int status, String message) {
        statuses.add(status);
    }
}
