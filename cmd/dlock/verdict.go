package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/dlock/dlock/conformance"
)

// A verdict is what verify --json shows. Fields may be added, never changed.
type verdict struct {
	Backend    string       `json:"backend"`
	Prefix     string       `json:"prefix"`
	TTL        milliseconds `json:"ttl_ms"`
	Guarantees []string     `json:"guarantees"`
	Clean      bool         `json:"clean"` // all that it stored has been deleted
	tally
	Rules []*rule `json:"rules"` // in order
}

// A rule is one of the contract's, or another topic of the suite.
type rule struct {
	Name string `json:"name"`
	tally
	Cases []caseResult `json:"cases"` // in order
}

type caseResult struct {
	Name     string       `json:"name"`
	Result   outcome      `json:"result"`
	Duration milliseconds `json:"duration_ms"`
	Reason   string       `json:"reason,omitzero"` // for a skip
	Failures []string     `json:"failures,omitzero"`
	Calls    string       `json:"calls,omitzero"`
}

type outcome string

const (
	passed  outcome = "pass"
	failed  outcome = "fail"
	skipped outcome = "skip"
)

type tally struct {
	Result  outcome `json:"result"`
	Passed  int     `json:"passed"`
	Failed  int     `json:"failed"`
	Skipped int     `json:"skipped"`
}

func (t *tally) count(o outcome) {
	*map[outcome]*int{passed: &t.Passed, failed: &t.Failed, skipped: &t.Skipped}[o]++
	switch {
	case t.Failed > 0:
		t.Result = failed
	case t.Passed > 0:
		t.Result = passed
	default:
		t.Result = skipped
	}
}

func (t tally) row(name string) []string {
	result := string(t.Result)
	if t.Result == failed {
		result = "FAIL"
	}
	return []string{name, result, strconv.Itoa(t.Passed), strconv.Itoa(t.Failed), strconv.Itoa(t.Skipped)}
}

const (
	disturbs = "it would disturb the servers"
	byLayout = "it must read or write the stored layout directly"
)

// reasons put the suite's reasons for a skip in the words of someone who has no harness.
var reasons = strings.NewReplacer(
	"the harness has no Restart hook", disturbs,
	"the harness has no Wipe hook", disturbs,
	"the harness has no StopMinority hook", disturbs,
	"the harness has no KillWatches hook", disturbs,
	"the harness has no Count hook", byLayout,
	"the harness has no Plant hook", byLayout,
	"the harness has no addresses: the backend lives in this process", "there is no network address to put a proxy in front of",
	"the harness has", "the URL has",
	"the backend does not declare", "this set-up does not claim",
)

func (v *verdict) add(r conformance.Result) {
	c := caseResult{Name: r.Name, Result: passed, Duration: inMilliseconds(r.Duration), Failures: r.Failures, Calls: r.Calls}
	if r.Failures != nil {
		c.Result = failed
	} else if r.Skipped != "" {
		c.Result, c.Reason = skipped, reasons.Replace(r.Skipped)
	}
	topic, _, _ := strings.Cut(r.Name, "/")
	i, found := slices.BinarySearchFunc(v.Rules, topic, func(r *rule, topic string) int {
		return cmp.Or(cmp.Compare(rank(r.Name), rank(topic)), cmp.Compare(r.Name, topic))
	})
	if !found {
		v.Rules = slices.Insert(v.Rules, i, &rule{Name: topic})
	}
	rule := v.Rules[i]
	rule.Cases = append(rule.Cases, c)
	slices.SortFunc(rule.Cases, func(a, b caseResult) int { return cmp.Compare(a.Name, b.Name) })
	rule.count(c.Result)
	v.count(c.Result)
}

// rank puts the contract's rules ahead of the other topics.
func rank(topic string) int {
	if strings.HasPrefix(topic, "Rule") {
		return 0
	}
	return 1
}

// failure is nil only if something was tested, and nothing failed.
func (v *verdict) failure() error {
	switch v.Result {
	case failed:
		return &failure{code: exitDanger}
	case skipped:
		return &failure{exitRefused, errors.New("every case was skipped")}
	default:
		return nil
	}
}

func (v *verdict) print(w io.Writer) error {
	rows := [][]string{{"RULE", "RESULT", "PASSED", "FAILED", "SKIPPED"}}
	var notes, failures strings.Builder
	skips := map[string][]string{}
	for _, r := range v.Rules {
		rows = append(rows, r.row(r.Name))
		for _, c := range r.Cases {
			switch c.Result {
			case skipped:
				skips[c.Reason] = append(skips[c.Reason], c.Name)
			case failed:
				fmt.Fprintf(&failures, "\nFAIL %s\n%s", c.Name, indent(strings.Join(c.Failures, "\n")))
			}
		}
	}
	for _, reason := range slices.Sorted(maps.Keys(skips)) {
		fmt.Fprintf(&notes, "\nSkipped, since %s:\n%s", reason, indent(strings.Join(skips[reason], "\n")))
	}
	if notes.WriteString(failures.String()); v.Failed > 0 {
		notes.WriteString("\nTo see the calls that led to a failure, use --json. To run one case again, use --only.\n")
	}
	head := [][]string{{"Backend", v.Backend}, {"Guarantees", cmp.Or(strings.Join(v.Guarantees, ", "), "none")}, {"Shortest TTL", v.TTL.String()}}
	// The table comes last, so that it is what stays on the screen.
	err := printTable(w, head)
	_, unwritten := io.WriteString(w, escape(notes.String())+"\n")
	return errors.Join(err, unwritten, printTable(w, append(rows, v.row("Total"))))
}

func indent(text string) string {
	return "  " + strings.NewReplacer("\n", "\n  ", "\t", "  ").Replace(strings.TrimSpace(text)) + "\n"
}
