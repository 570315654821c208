/*
 * Asks a peer's kernel whether the peer's process exists. Nobody answers datagrams for a process
 * that is stopped, so silence alone cannot tell it from one that has ended, or from a dead network.
 *
 * Each context listens at an RDMA CM port with a backlog of one, and never takes a request. So its
 * kernel keeps the first and rejects all others, over the same network as the datagrams. Once the
 * process has ended, it says that there is no such service. Two requests go at a time, in case one
 * is the first.
 */
#include <uct/verbs/verbs.h>

#include <ucs/sys/system.h>

#include <stdlib.h>

#define QUESTIONS 2

/* The statuses of an InfiniBand service resolution. */
#define NO_SUCH_SERVICE 1
#define REJECTED 2

typedef struct {
    verbs_cm_t cm;
    verbs_link_t *link;
} question_t;

struct verbs_inquiry {
    question_t questions[QUESTIONS];
    uint64_t asked_ns;
};

bool verbs_has_witness(const verbs_link_t *link, const verbs_port_t *port)
{
    return link->terms.peer_process.witness != 0 && link->iface->transport->cm.watch.events != 0 &&
           port->place.network >= VERBS_ROCE_V2_LINK_LOCAL;
}

static void end_questions(verbs_inquiry_t *inquiry)
{
    for (unsigned i = 0; i < QUESTIONS; i++)
        verbs_cm_end(&inquiry->questions[i].cm);
}

static void handle(verbs_cm_t *cm, const verbs_cm_event_t *event)
{
    verbs_link_t *link = ucs_container_of(cm, question_t, cm)->link;
    bool is_alive = event->status == REJECTED;

    if (event->type == RDMA_CM_EVENT_ROUTE_RESOLVED &&
        rdma_connect(cm->id, &(struct rdma_conn_param){0}) == 0)
        return;
    verbs_cm_end(cm);
    if (event->type != RDMA_CM_EVENT_UNREACHABLE || (!is_alive && event->status != NO_SUCH_SERVICE))
        return;
    end_questions(link->inquiry);
    if (link->dial != NULL)
        verbs_dial_take_verdict(link, is_alive);
    else
        verbs_resend_take_verdict(link, is_alive);
}

void verbs_witness_ask(verbs_link_t *link, const verbs_port_t *port, const verbs_place_t *to)
{
    uint64_t now = ucs_now_ns();

    if (!verbs_has_witness(link, port) ||
        (link->inquiry != NULL ? now - link->inquiry->asked_ns < VERBS_WITNESS_PAUSE_NS
                               : (link->inquiry = calloc(1, sizeof(*link->inquiry))) == NULL))
        return;
    end_questions(link->inquiry);
    link->inquiry->asked_ns = now;
    for (unsigned i = 0; i < QUESTIONS; i++) {
        question_t *question = &link->inquiry->questions[i];

        *question = (question_t){.cm.handle = handle, .link = link};
        verbs_cm_resolve(&question->cm, port, to, link->terms.peer_process.witness, RDMA_PS_UDP);
    }
}

void verbs_witness_dismiss(verbs_link_t *link)
{
    if (link->inquiry == NULL)
        return;
    end_questions(link->inquiry);
    free(link->inquiry);
    link->inquiry = NULL;
}
