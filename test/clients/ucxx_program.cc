// Built on UCXX's headers and Laneway's: a message to itself, with the request's text in UCXX's
// log.
#if __has_include(<ucxx/api.h>)
#include <ucxx/api.h>

int main()
{
    auto context = ucxx::contextBuilder(UCP_FEATURE_TAG | UCP_FEATURE_AM).build();
    auto worker = context->workerBuilder().build();
    auto endpoint = worker->endpointBuilder(worker->addressBuilder().build()).build();
    int sent = 42, received = 0;
    auto receive =
        worker->tagRecvBuilder(&received, sizeof(received), ucxx::Tag{1}, ucxx::TagMaskFull)
            .build();
    auto send = endpoint->tagSendBuilder(&sent, sizeof(sent), ucxx::Tag{1}).build();

    while (!send->isCompleted() || !receive->isCompleted())
        worker->progress();
    ucxx_warn("received %d", received);
    return received != sent;
}
#endif
