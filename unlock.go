package dlock

import (
	"context"
	"errors"
	"slices"
	"time"
)

// Unlock gives up this acquisition, and no other. It tries for a second to get
// the server's answer, then returns nil and finishes in the background.
//
// It returns [ErrLost] if the hold had ended before. Any other error means that
// the hold was sound, but the server refuses to release it, as when the user
// lacks a right: the lock then stays taken. A second call changes nothing.
func (l *Lease) Unlock() error {
	if l == nil {
		return errors.New("dlock: Unlock of a nil Lease")
	}
	c := l.lock.client
	c.mu.Lock()
	sound := l.checkLocked() == nil
	until, mode := l.validUntilLocked(), l.mode
	removals := l.releaseLocked(make([]*removal, 0, 1))
	outcome := l.outcome
	c.mu.Unlock()

	ended := time.Now()
	if len(removals) == 1 {
		removals[0].startHere()
	} else {
		startAll(removals)
	}
	if !c.store.awaitRemovals(context.Background(), answerTime/2, removals) {
		for _, r := range removals {
			r.hedge()
		}
		c.store.awaitRemovals(context.Background(), answerTime/2, removals)
	}
	if !sound {
		return outcome
	}

	var lost error
	for _, r := range removals {
		if gone, refusal := r.result(); refusal != nil {
			outcome = refusal
		} else if gone && !passed(until) { // past its validity, it may have expired after the work was done
			lost = errVanished
		}
	}
	if lost != nil {
		outcome = lost
	}
	if outcome != nil {
		c.mu.Lock()
		l.outcome = outcome
		c.mu.Unlock()
	}
	l.report(mode, ended, lost)
	return outcome
}

// releaseLocked lets go of the tickets. It appends the removals, which the caller
// must start, of those that no other lease shares and no cohort keeps.
func (l *Lease) releaseLocked(removals []*removal) []*removal {
	if l.released {
		return nil
	}
	l.released = true
	l.endLocked(context.Canceled)
	if l.timer != nil {
		l.timer.Stop()
	}
	for _, t := range l.tickets {
		if t == nil {
			continue
		}
		t.leases = slices.DeleteFunc(t.leases, func(other *Lease) bool { return other == l })
		if len(t.leases) == 0 && !t.passOnLocked() {
			t.noteHandOverLocked()
			removals = append(removals, t.removeLocked())
		}
	}
	// The removals are counted by now, so Close cannot find both counts at zero.
	l.lock.client.holds.add(-1)
	return removals
}

// report tells the observers that the hold has ended.
func (l *Lease) report(mode Mode, ended time.Time, lost error) {
	l.lock.client.store.events.emit(l.values, Event{
		Kind: EventHold, Names: l.lock.names, Mode: mode, Token: l.Token(),
		Start: l.granted, Duration: ended.Sub(l.granted), Err: lost,
	})
}
