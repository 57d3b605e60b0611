package main

import (
	"cmp"
	"fmt"
	"slices"
)

// A comparison sets one of dlock's figures against that of the best peer.
type comparison struct {
	title, workload, contender string
	metric                     metric
	// qualifies keeps out a peer that is fast by being unfair. Nil admits all.
	qualifies func(result) bool
}

func isFair(r result) bool        { return r.median(fairness) >= 0.95 }
func starvesNobody(r result) bool { return r.median(starved) == 0 }

var comparisons = []comparison{
	{"alone", "alone", ours, rate, nil},
	{"spread", "spread", ours, rate, nil},
	{"hot", "hot", ours, rate, isFair},
	{"hot, p99 wait", "hot", ours, p99, nil},
	{"crowd", "crowd", ours, rate, starvesNobody},
	{"crowd, p99 wait", "crowd", ours, p99, nil},
	{"crowd with Cohort", "crowd", oursCohort, rate, nil},
	{"alone+1ms", "alone+1ms", ours, rate, nil},
	{"hot+1ms", "hot+1ms", ours, rate, isFair},
}

// A ratio says how many times better dlock was than a peer, round by round.
type ratio struct {
	median, lowest, highest float64
	peer                    string
	qualified, interleaved  bool
}

func (r ratio) String() string {
	return fmt.Sprintf("%s (%s–%s)", times(r.median), times(r.lowest), times(r.highest))
}

func times(x float64) string {
	if x < 10 {
		return fmt.Sprintf("%.2f", x)
	}
	return figure(x)
}

func (r ratio) against() string {
	text := r.peer
	if !r.qualified {
		text += ", which starves fewest"
	}
	if !r.interleaved {
		text += ", from a separate run"
	}
	return text
}

func (c comparison) ratio(all results, backend string) (ratio, bool) {
	mine, ok := all.find(backend, c.workload, c.contender)
	peers := all.of(backend, c.workload).where(func(r result) bool { return r.isPeer() && r.median(c.metric) > 0 })
	if !ok || len(peers) == 0 {
		return ratio{}, false
	}
	rivals := peers.where(func(r result) bool { return c.qualifies == nil || c.qualifies(r) })
	qualified := len(rivals) > 0
	if !qualified {
		fewest := slices.MinFunc(peers, func(a, b result) int { return cmp.Compare(a.median(starved), b.median(starved)) })
		rivals = peers.where(func(r result) bool { return r.median(starved) == fewest.median(starved) })
	}
	best := slices.MinFunc(rivals, func(a, b result) int {
		return cmp.Compare(c.better(1, a.median(c.metric)), c.better(1, b.median(c.metric)))
	})

	// Rounds that were not side by side have no partner, so every pair counts.
	interleaved := best.Started.Equal(mine.Started) && len(best.Rounds) == len(mine.Rounds)
	var pairs []float64
	for i, my := range mine.Rounds {
		for j, their := range best.Rounds {
			if i == j || !interleaved {
				pairs = append(pairs, c.better(my[c.metric], their[c.metric]))
			}
		}
	}
	slices.Sort(pairs)
	return ratio{median(pairs), pairs[0], pairs[len(pairs)-1], best.Contender, qualified, interleaved}, true
}

func (c comparison) better(mine, theirs float64) float64 {
	if c.metric == p99 {
		return theirs / mine
	}
	return mine / theirs
}

// A scaling is two of dlock's workloads, of which one has ten times the other's load.
type scaling struct {
	title, small, large string
	unit                string
	cost                func(result) float64
}

func cycleTime(r result) float64 { return 1e6 / r.median(rate) }

var scalings = []scaling{
	{"64 to 640 names in use", "spread", "spread-640", "µs per cycle", cycleTime},
	{"8 to 80 clients", "hot", "hot-80", "µs per cycle", cycleTime},
	{"1,000 to 10,000 waiters", "queue-1k", "queue-10k", "µs per cycle", cycleTime},
	{"10,000 to 100,000 names held", "many", "many-100k", string(memory), func(r result) float64 { return r.median(memory) }},
}

func (s scaling) costs(all results, backend string) (small, large float64, ok bool) {
	before, ok := all.find(backend, s.small, ours)
	after, both := all.find(backend, s.large, ours)
	return s.cost(before), s.cost(after), ok && both
}
