package tensorlease

import (
	"context"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

// A sessionKeeper keeps a session open across restarts of the daemon. It asks each new daemon to
// resume the session, and opens a new one if the daemon does not know it.
type sessionKeeper struct {
	conn    *connection
	current *session // nil until one is opened
}

// run holds a session's stream open until the client is closed.
func (k *sessionKeeper) run(lifetime context.Context) {
	for lifetime.Err() == nil {
		switch obstacle := k.listen(lifetime); {
		case lifetime.Err() != nil:
		case obstacle.Reason == ErrRevoked:
			k.end(obstacle)
			<-lifetime.Done()
		case obstacle.Reason == ErrSessionUnknown && k.current != nil:
			k.conn.publish(connectionState{obstacle: k.conn.unreachable()})
			k.current.finish(failure(ErrLeaseLost, "the daemon was stopped and started, and leases from "+
				"before are lost. The client has a new session: lease anew"))
			k.current = nil
		default:
			k.conn.publish(connectionState{obstacle: obstacle})
			pause(lifetime, retryPause)
		}
	}
	k.end(closedError(ErrSessionUnknown, "client"))
	if k.current != nil {
		k.current.cache.releaseAtClose()
	}
}

// listen opens or resumes a session, acts on its events, and returns why its stream ended.
func (k *sessionKeeper) listen(lifetime context.Context) *Error {
	request := &pb.OpenSessionRequest{Name: k.conn.settings.name}
	if k.current != nil {
		request.Resume, request.Keep = k.current.token, k.current.holdings()
	}
	var attempt attempt
	stream, err := k.conn.stub.OpenSession(lifetime, request, attempt.options()...)
	for err == nil {
		var event *pb.OpenSessionResponse
		event, err = stream.Recv()
		switch {
		case event.GetOpened() != nil:
			if k.current == nil {
				k.current = newSession(k.conn, event.GetOpened())
			}
			k.current.cache.loseAllBut(event.GetOpened().LeaseIds)
			k.conn.publish(connectionState{session: k.current})
		case event.GetTrim() != nil:
			k.current.cache.makeRoom()
		case event.GetLeasesLost() != nil:
			lost := event.GetLeasesLost()
			k.current.cache.lose(lost.LeaseIds, errorFromWire(lost.Error).after(OutcomeNotRun))
		}
	}
	return k.conn.explain(lifetime, &attempt, err).after(OutcomeNotRun)
}

func (k *sessionKeeper) end(why *Error) {
	k.conn.publish(connectionState{obstacle: why, final: true})
	if k.current != nil {
		k.current.finish(why)
	}
}
