package conformance

import (
	"slices"
	"sync/atomic"
)

func cohortCases() []testCase {
	return slices.Concat(
		testCase{name: "CutOffWithMembersWaiting", run: cohortIsCutOff, lapses: true}.only(cohort),
		testCase{name: "HoldsOneAtATime", run: cohortHoldsOneAtATime}.only(cohort),
		testCase{name: "PassesOn", run: cohortPassesOn}.only(cohort),
		testCase{name: "FailedAttemptsLeaveNothing", run: failedAttemptsLeaveNothing}.only(cohort),
	)
}

func cohortHoldsOneAtATime(e *env) {
	peers := []*peer{e.client(), e.client()}
	inside := make(chan struct{}, 1)
	var token atomic.Int64
	e.together(4*len(peers), func(i int) {
		for range 4 {
			lease := e.start(e.ctx, peers[i%len(peers)].subject()).granted(e.recovery())
			if earlier := token.Swap(lease.Token()); lease.Token() < earlier {
				e.fatalf("a hold has the token %d after one with %d", lease.Token(), earlier)
			}
			e.occupy(inside)
			e.unlock(lease)
		}
	})
	e.free(peers[0])
}

// Members always wait, and one grant still serves no more than the cohort's size.
func cohortPassesOn(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.subject())
	token := lease.Token()
	outsider := b.queue(b.rival())
	for turn := 1; turn < cohortSize; turn++ {
		member := e.start(e.ctx, a.subject())
		member.blocked()
		e.unlock(lease)
		if lease = member.granted(prompt); lease.Token() != token {
			e.fatalf("turn %d of a cohort has the token %d, and the first had %d", turn+1, lease.Token(), token)
		}
	}
	member := e.start(e.ctx, a.subject())
	member.blocked()
	outsider.pending()
	e.unlock(lease)

	// Without FIFO, either may be next.
	e.eventually(prompt, "the lock to pass on", func() bool { return closed(member.done) || closed(outsider.done) })
	if closed(member.done) {
		member, outsider = outsider, member
	}
	for _, next := range []*attempt{outsider, member} {
		lease = next.granted(prompt)
		e.fenced(token, lease)
		e.unlock(lease)
	}
}

// A grant that was lost must not be handed to the next member.
func cohortIsCutOff(e *env) {
	e.widenGrace()
	a, b := e.client(), e.client()
	old := e.lock(a.subject())
	member, outsider := e.start(e.ctx, a.subject()), b.queue(b.rival())
	a.silence()
	lease := outsider.succeeds(old, e.lapse())
	a.heal()
	_ = e.release(old)
	a.warm()
	member.blocked()
	e.unlock(lease)
	e.fenced(lease.Token(), member.granted(e.recovery()))
}
