package conformance

import (
	"slices"
	"strconv"

	"github.com/dlock/dlock"
)

func multiCases() []testCase {
	return slices.Concat(
		testCase{name: "CutOffHolder", run: cutOffHolder, lapses: true}.only(multi),
		testCase{name: "LosesANameWhileWaiting", run: multiLosesANameWhileWaiting, lapses: true}.only(multi),
		testCase{name: "HoldsEveryName", run: multiHoldsEveryName}.only(multi),
		testCase{name: "AnyOrder", run: multiInAnyOrder}.only(multi),
		testCase{name: "MostNames", run: multiOfMostNames}.only(multi),
		testCase{name: "FailedAttemptsLeaveNothing", run: failedAttemptsLeaveNothing}.only(multi),
		testCase{name: "LostReply", run: lostReply}.only(multi),
		testCase{name: "ReleaseInOutage", run: releaseInOutage}.only(multi),
		testCase{name: "OneNameDeleted", run: deletedHolder}.only(multi),
	)
}

func multiHoldsEveryName(e *env) {
	a, b := e.client(), e.client()
	earlier := map[string]int64{}
	for _, name := range e.side.names {
		lease := e.lock(b.Mutex(name))
		earlier[name] = lease.Token()
		e.unlock(lease)
	}
	lease := e.lock(a.Multi(lockName, asideName, lockName))
	for _, name := range e.side.names {
		e.busy(b.RWMutex(name).RLocker())
		if token, ok := lease.TokenOf(name); !ok || token <= earlier[name] {
			e.fatalf("TokenOf(%q) gives %d, %t after a hold with %d", name, token, ok, earlier[name])
		}
	}
	e.unlock(lease)
	for _, name := range e.side.names {
		token, _ := lease.TokenOf(name)
		e.fenced(token, e.lock(b.Mutex(name)))
	}
}

// Any two of these share a name, so all exclude each other.
func multiInAnyOrder(e *env) {
	orders := [][]string{{"x", "y"}, {"y", "z"}, {"z", "x"}, {"z", "y", "x"}}
	peers := []*peer{e.client(), e.client()}
	inside := make(chan struct{}, 1)
	e.together(len(orders), func(i int) {
		for range 5 {
			lease := e.start(e.ctx, peers[i%len(peers)].Multi(orders[i]...)).granted(e.recovery())
			e.occupy(inside)
			e.unlock(lease)
		}
	})
}

// occupy stays a moment in one of the places, and fails if all are taken.
func (e *env) occupy(places chan struct{}) {
	select {
	case places <- struct{}{}:
		e.sleep(poll)
		<-places
	default:
		e.fatalf("more than %d held the lock at once", cap(places))
	}
}

func multiOfMostNames(e *env) {
	p := e.client()
	var names []string
	for i := range 64 {
		names = append(names, strconv.Itoa(i))
	}
	lease := e.start(e.ctx, p.Multi(names...)).granted(e.recovery())
	e.renewed(lease)
	e.busy(p.Mutex(names[63]))
	e.unlock(lease)
	e.unlock(e.start(e.ctx, p.Multi(names...)).granted(e.recovery()))
}

// The name that it had goes to a rival, so the grant must wait for that one again.
func multiLosesANameWhileWaiting(e *env) {
	a, b := e.client(), e.client()
	second := e.lock(b.Mutex(lockName))
	waiter := a.queue(a.subject())
	a.silence()
	first := e.start(e.ctx, b.Mutex(asideName)).granted(e.lapse())
	a.heal()
	a.warm()
	e.unlock(second)
	waiter.blocked()
	e.unlock(first)
	lease := waiter.granted(e.recovery())
	for _, l := range []dlock.Locker{b.Mutex(asideName), b.Mutex(lockName)} {
		e.busy(l)
	}
	e.unlock(lease)
}
