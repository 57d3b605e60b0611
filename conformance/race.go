package conformance

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/faultnet"
)

// A backend that reads and then writes has a window between the two, which
// chance seldom hits. These cases force it open: the proxy keeps back the n-th
// request of one call while other calls run, for each n that the call has. They
// guard rules 1, 6, 7 and 8 alike.

const (
	// holdTime is how long a request is kept back at most. The other calls may
	// rightly wait for it, as they do behind a transaction's row lock.
	holdTime = time.Second
	// maxRequests bounds n, for each server, since a call that polls has no last request.
	maxRequests = 12
	// maxConflicts is how many requests in a row meet a change.
	maxConflicts = 24
)

func raceCases() []testCase {
	return slices.Concat(
		testCase{name: "Enqueue", run: races(enqueueScenes), slow: true}.only(writer),
		testCase{name: "Renew", run: races(renewScenes), slow: true}.only(writer),
		testCase{name: "Remove", run: races(removeScenes), slow: true}.only(writer),
		testCase{name: "Wait", run: races(waitScenes), slow: true}.only(writer),
		testCase{name: "OwnCalls", run: races(ownScenes), slow: true}.only(writer),
		testCase{name: "SteadyConflict", run: steadyConflict, slow: true}.only(writer),
		testCase{name: "Permits", run: races(permitScenes), slow: true}.only(permit),
		testCase{name: "Downgrade", run: races(downgradeScenes), slow: true}.only(downgraded),
		testCase{name: "Break", run: breakRaces, slow: true}.only(writer),
	)
}

// A scene sets up a name, and calls one of the race's methods to overlap two actions.
type scene struct {
	name string
	play func(*race)
}

// A race is one playing of a scene, on a name of its own.
type race struct {
	*ledger
	slow, other *peer // both bare; it is slow's request that is kept back
	skip        int   // requests that pass first
	caught      bool  // the call had that many, and one more
}

func races(scenes []scene) func(*env) {
	return func(e *env) {
		e.needNetwork()
		e.settings.TTL = max(e.settings.TTL, longTTL) // so that no lapse mends what a race broke
		e.client()
		slow, other := e.bare(), e.bare()
		for _, s := range scenes {
			e.playEach(s, slow, other, e.newLedger)
		}
	}
}

// playEach plays a scene once for each request of its slow call.
func (e *env) playEach(s scene, slow, other *peer, newLedger func(scene string) *ledger) {
	for skip := range maxRequests * len(e.h.Addrs) {
		slow.beat()
		other.beat()
		r := &race{ledger: newLedger(fmt.Sprintf("%s, at request %d", s.name, skip+1)), slow: slow, other: other, skip: skip}
		s.play(r)
		if r.drain(other); !r.caught {
			return
		}
	}
}

// overlap starts call, and runs meanwhile when the request is kept back. If the
// call ends with fewer requests, meanwhile follows it.
func (r *race) overlap(call, meanwhile func()) {
	r.overlapWith(r.slow.proxy.HoldRequests(r.skip), prompt, call, meanwhile)
}

// overtake is overlap for a meanwhile that uses the slow client too.
func (r *race) overtake(call, meanwhile func()) {
	r.overlapWith(r.slow.proxy.HoldConnection(r.skip), prompt, call, meanwhile)
}

// overlapWith gives the call the time within to reach the request.
func (r *race) overlapWith(hold *faultnet.Hold, within time.Duration, call, meanwhile func()) {
	e := r.e
	called := e.spawn(call)
	if r.caught = r.slow.catches(hold, called, within); !r.caught {
		hold.Release()
	}
	acted := e.spawn(meanwhile)
	e.happens(acted, holdTime)
	r.slow.release(hold)
	<-called
	<-acted
	e.exitIfStopped()
}

// catches reports whether hold keeps back a request before the call ends.
func (p *peer) catches(hold *faultnet.Hold, called <-chan struct{}, within time.Duration) bool {
	select {
	case <-hold.Caught():
	case <-called:
	case <-time.After(within):
	}
	if !closed(hold.Caught()) {
		return false
	}
	p.note("has a request kept back")
	return true
}

func (p *peer) release(hold *faultnet.Hold) {
	if closed(hold.Caught()) {
		p.note("has its request delivered")
	}
	hold.Release()
}

// The name changes before every request of the call, so each retry conflicts
// again. A backend may give up with an error, but may not force its write or
// pretend that it succeeded.
func steadyConflict(e *env) {
	e.needNetwork()
	e.settings.TTL = max(e.settings.TTL, longTTL)
	e.client()
	slow, other := e.bare(), e.bare()
	for name, prepare := range map[string]func(*ledger) func(){
		"Enqueue": func(l *ledger) func() { return l.ticket(slow, backend.Read).enqueue },
		"Renew":   func(l *ledger) func() { return l.hold(slow, backend.Read).renew },
		"Remove":  func(l *ledger) func() { return l.hold(slow, backend.Read).remove },
	} {
		slow.beat()
		other.beat()
		l := e.newLedger(name + " while readers keep coming")
		call := prepare(l)
		hold := slow.proxy.HoldRequests(0)
		called := e.spawn(call)
		for n := 0; n < maxConflicts && slow.catches(hold, called, prompt) && !closed(called); n++ {
			joined := e.spawn(func() { l.join(other, backend.Read) })
			if !e.happens(joined, holdTime) {
				slow.release(hold)
				<-joined
				break
			}
			next := slow.proxy.HoldRequests(0)
			slow.release(hold)
			hold = next
		}
		hold.Release()
		<-called
		e.exitIfStopped()
		l.drain(other)
	}
}

// An operator's act on one holder must spare the next, and those who come meanwhile.
func breakRaces(e *env) {
	e.needNetwork()
	e.settings.TTL = max(e.settings.TTL, longTTL)
	e.inspector()
	slow, other := e.bare(), e.bare()
	store := slow.tap.Backend.(backend.Inspector)
	for name, act := range map[string]func(context.Context, backend.Entry) error{"Revoke": store.Revoke, "Evict": store.Evict} {
		e.playEach(scene{name + " while the lock changes hands", func(r *race) {
			holder := r.hold(other, backend.Write)
			var found []backend.Entry
			e.eventually(prompt, "Queue to show the holder", func() bool {
				found = insist(e, "Queue", func(ctx context.Context) ([]backend.Entry, error) { return store.Queue(ctx, r.name) })
				return len(found) > 0
			})
			holder.set(&holder.leaving)
			var next *entry
			r.overlap(func() {
				slow.note("calls " + name + " on " + describe(holder.Ticket))
				insist(e, name, func(ctx context.Context) (struct{}, error) { return struct{}{}, act(ctx, found[0]) })
			}, func() {
				holder.remove()
				next = r.hold(other, backend.Write)
			})
			if other.renew(next.Ticket)[0].Status == backend.Revoked {
				next.failf("was revoked in the place of the holder before it")
			}
		}}, slow, other, e.newLedger)
	}
}
