// Package doctor reads the settings of the servers behind a URL, and says which
// of them endanger a lock. It changes nothing.
//
// It knows no backend. Each registers its own checks, from its doctor.go. They go
// by the URL and not by an open backend, since they may show why Open failed.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dlock/dlock/backend"
)

// answerTime is what each server gets to answer.
const answerTime = 3 * time.Second

// Severity says how bad a finding is.
type Severity string

// The severities.
const (
	Danger  Severity = "danger"  // can yield two holders
	Warning Severity = "warning" // anything else worth fixing
)

// Finding is one problem, with all the servers that have it.
type Finding struct {
	// ID names the kind of problem, for scripts.
	ID       string   `json:"id"`
	Severity Severity `json:"severity"`
	Servers  []string `json:"servers"`
	Problem  string   `json:"problem"`
	Fix      string   `json:"fix"`
}

// A Check examines the servers behind one kind of URL.
type Check func(context.Context, *Exam)

// checks is by scheme. Only init functions write it.
var checks = map[string]Check{}

// Register sets the check for a URL scheme. Call it from an init function.
func Register(scheme string, check Check) { checks[scheme] = check }

// An Exam collects the findings about one URL. It is not safe for concurrent use.
type Exam struct {
	URL *backend.URL
	// TTL is the one that the URL asks for, or the default.
	TTL time.Duration

	granted  time.Duration
	findings []Finding
}

// Examine returns the findings, dangers first. Granted is the TTL in force, or
// zero if the backend could not be opened. A scheme without a check has none.
func Examine(ctx context.Context, u *backend.URL, granted time.Duration) []Finding {
	asked, _ := u.Settings.Resolve("") // ParseURL has checked them
	e := &Exam{URL: u, TTL: asked.TTL, granted: granted, findings: []Finding{}}
	if check := checks[u.Scheme]; check != nil {
		check(ctx, e)
	}
	slices.SortStableFunc(e.findings, func(a, b Finding) int { return cmp.Compare(a.Severity, b.Severity) })
	return e.findings
}

// Add records a problem of these servers, in one finding with any others that have it.
func (e *Exam) Add(severity Severity, id, problem, fix string, servers ...string) {
	i := slices.IndexFunc(e.findings, func(f Finding) bool { return f.ID == id && f.Problem == problem })
	if i < 0 {
		i, e.findings = len(e.findings), append(e.findings, Finding{ID: id, Severity: severity, Problem: problem, Fix: fix})
	}
	e.findings[i].Servers = append(e.findings[i].Servers, servers...)
}

// Unchecked keeps a check that could not be made from passing for one that did.
func (e *Exam) Unchecked(what string, err error, servers ...string) {
	e.Add(Warning, "unchecked", fmt.Sprintf("Could not read %s: %s.", what, strings.TrimRight(err.Error(), ". ")),
		"If the server is down, start it. If it refused, run doctor as a user who may ask.", servers...)
}

// CheckTTL warns if the server granted another TTL than the URL asks for.
func (e *Exam) CheckTTL(fix string) {
	asked, granted := e.TTL, e.granted
	if granted == 0 || granted == asked {
		return
	}
	effect := "a crashed holder keeps its lock for longer"
	if granted < asked {
		effect = "a shorter outage costs a holder its lock"
	}
	e.Add(Warning, "ttl-clamped", fmt.Sprintf("The server granted a TTL of %v, not %v, so %s.", granted, asked, effect), fix, e.URL.Hosts...)
}

// AskAll asks the servers at once, and returns the answers that came, in order.
// It reports the other servers as unchecked.
func AskAll[T any](ctx context.Context, e *Exam, what string, addrs []string, ask func(context.Context, string) (T, error)) (answers []T) {
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	all, errs := make([]T, len(addrs)), make([]error, len(addrs))
	var asking sync.WaitGroup
	for i, addr := range addrs {
		asking.Go(func() { all[i], errs[i] = ask(ctx, addr) })
	}
	asking.Wait()
	for i, err := range errs {
		if err != nil {
			e.Unchecked(what, err, addrs[i])
		} else {
			answers = append(answers, all[i])
		}
	}
	return answers
}
