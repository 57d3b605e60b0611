package conformance

import (
	"context"
	"slices"

	"github.com/dlock/dlock/backend"
)

func orderCases() []testCase {
	return slices.Concat(
		testCase{name: "DeadWaiters", run: deadWaiters, lapses: true}.only(writer),
		testCase{name: "CutOffWaiter", run: cutOffWaiter, lapses: true}.on(writer, reader),
		testCase{name: "WaitersKeepTheirPlace", run: waitersKeepTheirPlace, lapses: true}.only(writer),
		testCase{name: "GrantsFollowArrival", run: grantsFollowArrival}.only(writer),
		testCase{name: "AdjacentReadersEnterTogether", run: adjacentReadersEnterTogether}.only(writer),
		testCase{name: "TryDoesNotJump", run: tryDoesNotJump}.on(writer, reader),
		testCase{name: "ReadersCannotStarveAWriter", run: readersCannotStarveAWriter}.only(writer),
		testCase{name: "WaiterLeaves", run: waiterLeaves}.on(writer, reader),
		testCase{name: "ReadersFollowAWriterThatLeaves", run: readersFollowAWriterThatLeaves}.only(reader),
	)
}

// inTurn checks that each waiter is granted before any behind it.
func (e *env) inTurn(waiters []*attempt) {
	for i, w := range waiters {
		e.eventually(prompt, "the next waiter's turn", func() bool {
			if slices.ContainsFunc(waiters[i+1:], func(later *attempt) bool { return closed(later.done) }) {
				e.fatalf("waiter %d of %d was overtaken", i+1, len(waiters))
			}
			return closed(w.done)
		})
		e.unlock(w.granted(prompt))
	}
}

func (e *env) lineUp(peers []*peer, n int) (waiters []*attempt) {
	for i := range n {
		p := peers[i%len(peers)]
		waiters = append(waiters, p.queue(p.subject()))
	}
	return waiters
}

func grantsFollowArrival(e *env) {
	peers := []*peer{e.client(), e.client(), e.client()}
	e.needGuarantee(backend.FIFO)
	lease := e.lock(peers[0].rival())
	waiters := e.lineUp(peers, 8)
	e.unlock(lease)
	e.inTurn(waiters)
}

// Neither renewals nor a repeated Enqueue may move a waiter.
func waitersKeepTheirPlace(e *env) {
	peers := []*peer{e.client(), e.client(), e.client()}
	e.needGuarantee(backend.FIFO)
	lease := e.lock(peers[2].rival())
	allQueued := make(chan struct{})
	peers[0].tap.once(opWait, func(ctx context.Context, _ call) ([]backend.State, error) {
		select {
		case <-allQueued:
		case <-ctx.Done():
		}
		return nil, errInjected
	})
	waiters := e.lineUp(peers, 5)
	close(allQueued)
	e.sleep(e.ttl() * 5 / 4)
	e.unlock(lease)
	e.inTurn(waiters)
}

func adjacentReadersEnterTogether(e *env) {
	a, b := e.client(), e.client()
	e.needGuarantee(backend.FIFO)
	lease := e.lock(a.writer())
	first, second := a.queue(a.reader()), b.queue(b.reader())
	between, last := b.queue(b.writer()), a.queue(a.reader())
	e.unlock(lease)
	first.granted(prompt)
	second.granted(prompt)
	last.blocked()
	between.pending()
	e.unlock(first.lease)
	e.unlock(second.lease)
	between.granted(prompt)
	last.blocked()
	e.inTurn([]*attempt{between, last})
}

// The waiter is slow to hear of its turn, which is when a try could slip in.
func tryDoesNotJump(e *env) {
	a, b := e.client(), e.client()
	e.needGuarantee(backend.FIFO)
	lease := e.lock(a.subject())
	b.tap.inject(opWait, hang)
	b.queue(b.rival())
	e.busy(a.subject())
	e.unlock(lease)
	e.busy(a.subject())
}

// Readers overlap, so the lock is never free unless new ones are kept out.
func readersCannotStarveAWriter(e *env) {
	a, b := e.client(), e.client()
	reading := e.lock(a.reader())
	waiter := b.queue(b.writer())
	e.eventually(e.lapse(), "readers to make way for a writer", func() bool {
		next, err := e.try(e.ctx, a.reader())
		if err == nil {
			e.unlock(reading)
			reading = next
		}
		return err != nil
	})
	late := a.queue(a.reader())
	e.unlock(reading)
	lease := waiter.granted(prompt)
	late.pending()
	e.unlock(lease)
	late.granted(prompt)
}

// The departure wakes the waiter behind, which must not take it for its turn.
func waiterLeaves(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.rival())
	middle, last := a.queue(a.rival()), b.queue(b.subject())
	middle.giveUp()
	last.blocked()
	e.unlock(lease)
	last.granted(prompt)
}

func readersFollowAWriterThatLeaves(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.reader())
	middle := a.queue(a.writer())
	b.deafToRenewals()
	last := b.queue(b.reader())
	middle.giveUp()
	last.granted(prompt)
	e.unlock(lease)
}

// Their leases must run out side by side, not each from when its turn comes.
func deadWaiters(e *env) {
	live, dead := e.client(), []*peer{e.client(), e.client()}
	lease := e.lock(live.rival())
	e.lineUp(dead, 6)
	last := live.queue(live.subject())
	for _, p := range dead {
		p.silence()
	}
	e.unlock(lease)
	last.granted(e.lapse())
}

// The waiter's entry lapses, perhaps after a grant that it never heard of.
func cutOffWaiter(e *env) {
	a, b := e.client(), e.client()
	first := e.lock(a.rival())
	waiter := b.queue(b.subject())
	b.silence()
	e.unlock(first)
	second := e.start(e.ctx, a.rival()).granted(e.lapse())

	b.heal()
	b.warm()
	waiter.blocked()
	e.unlock(second)
	lease := waiter.granted(e.recovery())
	e.busy(a.rival())
	if e.side.mode == backend.Write {
		e.fenced(second.Token(), lease)
	}
	e.unlock(lease)
}
