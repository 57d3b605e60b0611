package conformance

import (
	"errors"
	"slices"
	"strings"

	"github.com/dlock/dlock"
)

func labelCases() []testCase {
	return slices.Concat(
		testCase{name: "OneForEachAcquisition", run: oneLabelForEachAcquisition}.only(writer),
		testCase{name: "AreText", run: labelsAreText}.only(writer),
		testCase{name: "LastAsLongAsTheHold", run: labelLasts, lapses: true}.on(writer, downgraded),
		testCase{name: "ExplainABusyLock", run: labelExplainsBusy}.only(writer),
	)
}

// labelled checks the labels of a name's entries, in any order.
func (p *peer) labelled(want ...string) {
	var got []string
	for _, entry := range p.inspect() {
		got = append(got, entry.Label)
	}
	slices.Sort(got)
	if slices.Sort(want); !slices.Equal(got, want) {
		p.e.fatalf("Inspect gives the labels %q, want %q", got, want)
	}
}

// All the tickets are one client's, so a store that kept one owner for each would mix them up.
func oneLabelForEachAcquisition(e *env) {
	judge, a := e.inspector(), e.client(dlock.WithLabel("the client's"))
	leases := []*dlock.Lease{
		e.lock(a.RWMutex(lockName, dlock.Label("first")).RLocker()),
		e.lock(a.RWMutex(lockName, dlock.Label("")).RLocker()),
		e.lock(a.reader()),
	}
	waiter := a.queue(a.subject(dlock.Label("waiter")))
	judge.labelled("first", "", "the client's", "waiter")
	for _, lease := range leases {
		e.unlock(lease)
	}
	lease := waiter.granted(prompt)
	judge.labelled("waiter")
	e.unlock(lease)
}

// The longest ones take six times their size as JSON.
func labelsAreText(e *env) {
	p := e.inspector()
	for _, label := range []string{
		" a\r\n", "a\x00b", `\`, `","mode":"read`, `'; -- %s $1`, "a/b:{c}", "\u2028\ufffd",
		strings.Repeat("🔒", 64), strings.Repeat("\x01", 256),
	} {
		lease := e.lock(p.subject(dlock.Label(label)))
		p.labelled(label)
		e.busy(p.reader())
		e.unlock(lease)
	}
}

// A renewal or a downgrade may store the ticket anew.
func labelLasts(e *env) {
	p := e.inspector(dlock.WithLabel("the client's"))
	lease := e.lock(p.subject(dlock.Label("the hold's")))
	e.renewed(lease)
	p.labelled("the hold's")
	e.unlock(lease)
}

func labelExplainsBusy(e *env) {
	a, b := e.inspector(), e.client()
	lease := e.lock(a.subject(dlock.Label("the holder")))
	a.queue(a.subject(dlock.Label("a waiter")))
	_, err := e.try(e.ctx, b.subject(dlock.ExplainBusy()))
	e.is(err, dlock.ErrBusy, "TryLock of a lock that is taken")
	busy, ok := errors.AsType[*dlock.BusyError](err)
	if !ok || len(busy.Holders) != 1 || busy.Holders[0].Label != "the holder" || busy.Holders[0].Token != lease.Token() {
		e.fatalf("ErrBusy says %q, want the one holder with its label and the token %d", err, lease.Token())
	}
}
