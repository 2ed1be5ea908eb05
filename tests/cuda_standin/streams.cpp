// Streams, events and graphs. A stream's work is done only when the host waits for it.
#include <deque>
#include <set>
#include <vector>

#include "driver.h"

using namespace standin;

struct CUgraph_st {
    std::vector<std::function<void()>> work;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
    std::deque<std::function<void()>> queue;
    size_t done = 0;
    CUgraph capture = nullptr;

    size_t queued() const { return done + queue.size(); }

    CUresult run_until(size_t mark) {
        if (capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        counters.waits += done < mark;
        for (; done < mark; done++, queue.pop_front())
            if (!sticky_error) queue.front()();
        return sticky_error;
    }
};

struct CUevent_st {
    CUstream stream = nullptr;
    size_t mark = 0;
    int queries = 0;
};

static std::set<CUstream> streams;

bool standin::any_capture() {
    for (CUstream stream : streams)
        if (stream->capture) return true;
    return false;
}

void standin::finish_all_streams() {
    for (CUstream stream : streams) stream->run_until(stream->queued());
}

CUresult standin::enqueue(CUstream stream, std::function<void()> work) {
    if (!has_context()) return CUDA_ERROR_INVALID_CONTEXT;
    if (!streams.count(stream)) return CUDA_ERROR_INVALID_HANDLE;  // the default stream among them
    if (stream->capture) stream->capture->work.push_back(work);
    else stream->queue.push_back(work);
    return sticky_error;
}

API cuStreamCreate(CUstream *stream, unsigned) {
    streams.insert(*stream = new CUstream_st);
    return CUDA_SUCCESS;
}

API cuStreamSynchronize(CUstream stream) { return stream->run_until(stream->queued()); }

API cuStreamDestroy(CUstream stream) {
    cuStreamSynchronize(stream);
    streams.erase(stream);  // not deleted, as an event may outlive it
    return CUDA_SUCCESS;
}

API cuEventCreate(CUevent *event, unsigned) {
    *event = new CUevent_st;
    return CUDA_SUCCESS;
}

API cuEventRecord(CUevent event, CUstream stream) {
    *event = {stream, stream->queued()};
    return stream->capture ? CUDA_ERROR_CAPTURED_EVENT : sticky_error;
}

API cuEventSynchronize(CUevent event) {
    return event->stream ? event->stream->run_until(event->mark) : sticky_error;
}

// Work takes a few queries to finish, so that a caller that polls sees both answers.
API cuEventQuery(CUevent event) {
    if (event->stream && event->stream->done < event->mark && ++event->queries < 6) return CUDA_ERROR_NOT_READY;
    return cuEventSynchronize(event);
}

// A piece of work takes a microsecond.
API cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    *milliseconds = (end->mark - start->mark) * 1e-3f;
    return end->stream->done < end->mark ? CUDA_ERROR_NOT_READY : sticky_error;
}

API cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    return enqueue(stream, [recorded = *event]() mutable { cuEventSynchronize(&recorded); });
}

API cuEventDestroy(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

API cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
    stream->capture = new CUgraph_st;
    return sticky_error;
}

API cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    *graph = stream->capture;
    stream->capture = nullptr;
    return *graph ? sticky_error : CUDA_ERROR_ILLEGAL_STATE;
}

API cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) {
    *executable = new CUgraphExec_st{*graph};
    return CUDA_SUCCESS;
}

API cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    counters.graph_launches++;
    for (auto &work : executable->work)
        if (CUresult error = enqueue(stream, work)) return error;
    return CUDA_SUCCESS;
}

API cuGraphDestroy(CUgraph graph) {
    delete graph;
    return CUDA_SUCCESS;
}

API cuGraphExecDestroy(CUgraphExec executable) {
    delete executable;
    return CUDA_SUCCESS;
}
