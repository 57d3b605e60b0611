package vote

import (
	"slices"
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/clock"
)

// keepMinority is how long a claim keeps a minority after a round has settled. Each
// round lasts a round trip, so far nodes get longer by themselves. After the last
// pause the claim yields, and the series starts again.
var keepMinority = [...]time.Duration{10 * time.Millisecond, 40 * time.Millisecond, 160 * time.Millisecond, 320 * time.Millisecond}

// keepCutOff is how long a claim stays in the queues once it cannot reach a majority.
// Nodes that were only slow are back by then, and have cost it no vote.
const keepCutOff = 200 * time.Millisecond

// Ask puts the question that [Claim.State] answers. With try, the ticket joins no
// queue. A round that is open goes on, so a caller that gives up and asks again
// loses nothing.
func (c *Claim) Ask(now time.Time, try bool) {
	if c.phase != contending {
		return
	}
	c.asked, c.try, c.until = now, try, now.Add(c.group.TTL)
	if !c.voting {
		c.openRound(now)
	}
	for i := range c.nodes {
		if n := &c.nodes[i]; n.refusal != nil && !n.busy {
			n.stale = true
		}
	}
}

// State is Held once the claim is granted, Waiting if a majority has answered and
// shown a rival, Gone if it has lapsed, and Unknown during a round.
func (c *Claim) State(now time.Time) backend.State {
	switch {
	case c.phase == granted && !clock.Passed(now, c.until):
		return backend.State{Status: backend.Held, Token: c.token, Until: c.until}
	case c.phase != contending:
		return backend.State{Status: backend.Gone}
	case c.voting:
		return backend.State{}
	default:
		return backend.State{Status: backend.Waiting}
	}
}

func (c *Claim) openRound(now time.Time) {
	c.voting, c.token, c.final = true, c.group.propose(now), false
	for i := range c.nodes {
		c.nodes[i].stale = true
	}
}

// hasAnswered is true of a node whose last word is a usable answer.
func hasAnswered(n *node, up, pending bool) bool {
	return up && !pending && n.refusal == nil && n.status != backend.Unknown
}

func hasVoted(n *node, up, pending bool) bool {
	return hasAnswered(n, up, pending) && n.status == backend.Held
}

// isKept is true of a node that the ticket may be keeping from others.
func isKept(n *node, up, _ bool) bool { return up && (n.status == backend.Held || n.told) }

// contend counts the votes, and decides what a waiting claim does next.
func (c *Claim) contend(now time.Time) {
	agreed := make([]time.Time, 0, 8)
	for i := range c.nodes {
		switch n := &c.nodes[i]; {
		case n.status != backend.Held:
		case clock.Passed(now, n.until):
			n.stale = n.stale || !n.busy && n.refusal == nil
		case n.token == c.token:
			agreed = append(agreed, n.until)
		}
	}

	quorum, votes, kept := c.group.Quorum(), c.count(hasVoted), c.count(isKept)
	cutOff := c.cutOff()
	if !cutOff {
		c.withdraw = time.Time{}
	} else if c.withdraw.IsZero() {
		c.withdraw = now.Add(keepCutOff)
	}
	switch {
	case len(agreed) >= quorum:
		slices.SortFunc(agreed, time.Time.Compare)
		c.grant(agreed[len(agreed)-quorum])
	case cutOff:
		if c.voting = true; !now.Before(c.withdraw) {
			c.giveBackAll(Withdraw)
		}
	case votes >= quorum:
		c.finalize()
		c.contend(now) // they may have agreed by chance
	case c.voting && (votes+c.count(isPending) >= quorum || c.count(hasAnswered) < quorum):
		// The answers to come can still change the result.
	case !c.voting && kept >= quorum:
		c.openRound(now)
	case kept == 0:
		c.voting, c.giveBack, c.splits = false, time.Time{}, 0
	case c.giveBack.IsZero():
		c.voting, c.giveBack = false, now.Add(keepMinority[c.splits])
	case now.Before(c.giveBack):
		c.voting = false
	default:
		verb := Enqueue
		if c.splits = (c.splits + 1) % len(keepMinority); c.splits == 0 {
			verb = Yield
		}
		c.giveBackAll(verb)
		c.openRound(now)
	}
}

// finalize starts the round that records the highest of a majority's tokens.
func (c *Claim) finalize() {
	c.voting, c.token, c.final = true, 0, true
	var voters []*node
	for i := range c.nodes {
		if n := &c.nodes[i]; hasVoted(n, !c.group.Links[i].Down, n.stale || n.busy) {
			c.token, voters = max(c.token, n.token), append(voters, n)
		}
	}
	for _, n := range voters {
		n.stale = n.token != c.token
	}
}

// giveBackAll stops counting on the nodes that the claim keeps, before any request
// can free them. A withdrawal also leaves those where it waits.
func (c *Claim) giveBackAll(verb Verb) {
	c.giveBack = time.Time{}
	for i := range c.nodes {
		n, up := &c.nodes[i], !c.group.Links[i].Down
		if isKept(n, up, false) || up && verb == Withdraw && n.status == backend.Waiting {
			n.giveUp(verb)
		}
	}
}

func (n *node) giveUp(verb Verb) {
	n.attempt++
	n.status, n.told, n.stale, n.giveWith = backend.Unknown, false, true, verb
}

func (c *Claim) grant(until time.Time) {
	c.phase, c.until, c.final = granted, until, true
	for i := range c.nodes {
		n := &c.nodes[i]
		// Only a node that has not heard of the ticket gets it now. A renewal mends the others.
		n.stale, n.recheck, n.giveWith = n.stale && n.stores == 0, time.Time{}, ""
	}
}

// lapse ends a claim that its owner has stopped renewing. Its own requests extend
// the ticket's lease, and must not keep it in the queues for good.
func (c *Claim) lapse() {
	c.phase = lapsed
	for i := range c.nodes {
		if n := &c.nodes[i]; n.stores > 0 {
			n.giveUp(Withdraw)
			n.recheck = time.Time{}
		}
	}
}
