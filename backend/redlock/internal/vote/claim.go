package vote

import (
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/clock"
)

type phase uint8

const (
	contending phase = iota // in the queues
	granted
	lapsed   // nobody has renewed it while it waited
	released // only removals are left
)

// A Claim is this client's side of one ticket.
type Claim struct {
	group *Group
	nodes []node
	phase phase
	asked time.Time // when the caller last put a question
	// until is when the claim ends by itself: a TTL after its last renewal, the end
	// of its validity once granted, and the end of what it owes once released.
	until time.Time
	token int64
	final bool

	try      bool
	voting   bool      // a round is open
	giveBack time.Time // when to give back a minority
	splits   int       // how often that has not helped
	withdraw time.Time // when to leave the queues, if it is still cut off

	downgraded bool
}

// A node is what a claim knows of one node, and owes it. Every hold has one for each
// node, so the small fields stand together.
type node struct {
	attempt  int
	recheck  time.Time // when another request will be due
	giveWith Verb      // Yield or Withdraw, until that is done

	// What the node has said, on this attempt.
	token   int64
	until   time.Time // of the vote
	refusal error
	status  backend.Status
	told    bool // it has announced a grant that no answer has shown yet
	demoted bool // it has answered the downgrade

	busy   bool   // the answer to the latest request is awaited
	stale  bool   // another request is due
	serial uint32 // of the latest request, the only one whose answer is believed

	stores, unanswered uint32 // requests that can have added the ticket, and those that still could
	removal
}

// New returns the claim of a ticket that no node has yet.
func New(g *Group) *Claim { return &Claim{group: g, nodes: make([]node, len(g.Links))} }

// Step appends the requests to send now. It also returns when to step again if
// nothing happens until then, or zero.
func (c *Claim) Step(now time.Time, requests []Request) (_ []Request, again time.Time) {
	if c.phase == contending && !now.Before(c.until) {
		c.lapse()
	}
	for i := range c.nodes {
		if n := &c.nodes[i]; c.rechecks() && !n.recheck.IsZero() && !now.Before(n.recheck) {
			n.stale, n.recheck = true, time.Time{}
		}
	}
	if c.phase == contending {
		c.contend(now)
	}

	// While answers are awaited they bring the next step, so an uncontended lock needs no timer.
	cutOff := c.cutOff()
	switch {
	case c.phase == contending && !c.voting:
		again = earliest(c.until, c.giveBack)
	case c.phase == contending && c.withdraw.After(now):
		again = earliest(c.until, c.withdraw)
	case c.phase == contending && cutOff, c.phase == released && c.count(isOwedAndDown) > 0:
		again = c.until
	}
	for i := range c.nodes {
		n := &c.nodes[i]
		if verb := c.due(n, cutOff, now); verb != "" && !n.busy && !c.group.Links[i].Down {
			requests = append(requests, c.send(i, verb, now))
		}
		if c.rechecks() {
			again = earliest(again, n.recheck)
		}
	}
	return requests, again
}

// rechecks wait for the end of a round. On nodes that must be polled, they would
// keep a majority from ever having answered at the same time.
func (c *Claim) rechecks() bool { return c.phase != contending || !c.voting }

func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// due returns the operation that the node should get next, if any.
func (c *Claim) due(n *node, cutOff bool, now time.Time) Verb {
	switch {
	case c.phase == granted && n.stale && !clock.Passed(now, c.until):
		return Restore
	case c.phase == granted && c.downgraded && n.stores > 0 && !n.demoted && n.refusal == nil:
		return Downgrade
	case n.giveWith == Withdraw && (cutOff || c.phase == lapsed):
		return Withdraw
	case !n.stale || c.phase == granted || c.phase == lapsed:
		return ""
	case c.phase == released:
		return Remove
	case cutOff && n.refusal == nil: // only a node that has refused can end that
		return ""
	case c.try:
		return Try
	case n.giveWith == Yield:
		return Yield
	default:
		return Enqueue
	}
}

func (c *Claim) send(i int, verb Verb, now time.Time) Request {
	n := &c.nodes[i]
	n.serial++
	n.busy, n.told, n.recheck = true, false, time.Time{}
	if verb != Withdraw {
		n.stale, n.giveWith = false, ""
	}
	if verb.Stores() {
		n.stores, n.unanswered, n.demoted = n.stores+1, n.unanswered+1, false
	} else if verb == Remove {
		n.removals, n.overtakes = n.removals+1, n.unanswered > 0
	}
	return Request{Node: i, Verb: verb, Attempt: n.attempt, Token: c.token, Final: c.final, Behind: n.unanswered > 0, serial: n.serial, sent: now}
}

// Answered takes in what came of a request. If the answer was lost, mark the link
// as down first, so that the request is not sent again at once.
func (c *Claim) Answered(now time.Time, r Request, a Answer) {
	n := &c.nodes[r.Node]
	lost := a.Status == backend.Unknown && a.Refusal == nil
	if r.Verb.Stores() && !lost {
		n.unanswered--
		if r.Verb == Try && a.Status == backend.Gone && n.stores == 1 {
			n.stores = 0
		}
		if c.phase == released && n.unanswered == 0 && !n.recheck.IsZero() {
			n.recheck = now // one more removal now settles it
		}
	}
	if r.serial != n.serial || !n.busy {
		return
	}
	n.busy = false
	switch {
	case lost:
		n.stale = n.stale || r.Verb != Downgrade
	case r.Verb == Remove:
		n.removed(now, a)
	case r.Attempt != n.attempt: // it speaks of a vote that has been given back
	case r.Verb == Withdraw:
		n.giveWith = ""
	case a.Refusal != nil:
		n.refusal, n.token = a.Refusal, 0
	default:
		n.refusal, n.demoted = nil, r.Verb == Downgrade
		n.status, n.token, n.until = a.Status, a.Token, r.sent.Add(c.group.Validity)
		if a.holds() {
			n.status, n.told = backend.Held, false
			n.stale = n.stale && r.Token != c.token // only a later round needs more
			c.group.token = max(c.group.token, a.Token)
		} else if a.Status == backend.Waiting && c.phase == contending {
			n.recheck = now.Add(a.Recheck)
		}
	}
}

// Told takes in a node's announcement that the ticket holds there. It may be old,
// so it is no vote, only a reason to ask for one.
func (c *Claim) Told(i int) {
	if n := &c.nodes[i]; c.phase == contending && (n.status != backend.Held || n.busy) {
		n.told, n.stale = true, n.stale || c.voting
	}
}

// Look makes a waiting claim ask a node again.
func (c *Claim) Look(i int) {
	if n := &c.nodes[i]; c.phase == contending && (n.status != backend.Held || n.busy) {
		n.stale = true
	}
}

// Reconnected follows a link's return. An answer that is still awaited may never come.
func (c *Claim) Reconnected(i int) {
	n := &c.nodes[i]
	n.stale = n.stale || c.phase == contending || n.busy && c.phase == released
	n.busy = false
}

// count returns the number of nodes for which is holds. It is told whether the
// node is up, and whether an answer can be expected from it.
func (c *Claim) count(is func(n *node, up, pending bool) bool) (count int) {
	for i := range c.nodes {
		n, up := &c.nodes[i], !c.group.Links[i].Down
		if is(n, up, up && (n.stale || n.busy)) {
			count++
		}
	}
	return count
}

func isOwedAndDown(n *node, up, _ bool) bool { return !up && (n.stale || n.busy) }

func isPending(_ *node, _, pending bool) bool { return pending }

// cutOff reports whether the nodes that are down or refuse leave no majority.
func (c *Claim) cutOff() bool {
	return c.group.blocking(c.count(func(n *node, up, _ bool) bool { return !up || n.refusal != nil }))
}

// Failed reports whether the last question has no answer for lack of a majority,
// with an error that has been seen since it was put. Silence alone is no failure.
func (c *Claim) Failed() bool {
	unusable, fresh := 0, false
	for i, link := range c.group.Links {
		n := &c.nodes[i]
		refused := !link.Down && n.refusal != nil && !n.stale && !n.busy
		if needed := c.phase != released || !n.free(); link.Down && needed || refused {
			unusable++
			fresh = fresh || refused || link.Err != nil && !link.Failed.Before(c.asked)
		}
	}
	return fresh && c.group.blocking(unusable)
}

// Cause returns why a node is of no use to the claim, or nil.
func (c *Claim) Cause(i int) error {
	if link := c.group.Links[i]; link.Down {
		return link.Err
	}
	return c.nodes[i].refusal
}
