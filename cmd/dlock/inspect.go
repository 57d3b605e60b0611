package main

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/dlock/dlock"
)

const (
	inspectors   = 16 // names that ls asks about at once
	completeTime = 2 * time.Second
)

// A lockState is one name as --json shows it. Fields may be added, never changed.
type lockState struct {
	Name    string  `json:"name"`
	Holders []entry `json:"holders"`
	Waiters []entry `json:"waiters"`
}

type entry struct {
	Mode    dlock.Mode `json:"mode"`
	Permits int        `json:"permits,omitzero"`
	Token   int64      `json:"token,omitzero"`
	Host    string     `json:"host,omitzero"`
	PID     int        `json:"pid,omitzero"`
	Label   string     `json:"label,omitzero"`
	Since   time.Time  `json:"since,omitzero"`
	Broken  bool       `json:"broken"`
	Foreign bool       `json:"foreign"`
}

func inspect(ctx context.Context, c *dlock.Client, name string) (lockState, error) {
	found, err := c.Inspect(ctx, name)
	return stateOf(name, found), err
}

func stateOf(name string, found []dlock.Entry) lockState {
	state := lockState{name, []entry{}, []entry{}}
	for _, e := range found {
		list := &state.Waiters
		if e.Held {
			list = &state.Holders
		}
		*list = append(*list, entry{e.Mode, e.Permits, e.Token, e.Host, e.PID, e.Label, e.Since, e.Broken, e.Foreign})
	}
	return state
}

func (s lockState) heldBy() string {
	switch n := len(s.Holders); n {
	case 0:
		return "-"
	case 1:
		return s.Holders[0].owner()
	default:
		return fmt.Sprintf("%s and %d more", s.Holders[0].owner(), n-1)
	}
}

func (e entry) owner() string {
	switch {
	case e.Foreign:
		return "another library"
	case e.Label == "":
		return fmt.Sprintf("%s pid %d", e.Host, e.PID)
	}
	return fmt.Sprintf("%s pid %d (%s)", e.Host, e.PID, e.Label)
}

// String is for a line of text, where a table has a row.
func (e entry) String() string {
	parts := []string{plain(e.owner())}
	if !e.Foreign {
		parts = append(parts, plain(e.mode()))
	}
	if e.Token != 0 {
		parts = append(parts, fmt.Sprint("token ", e.Token))
	}
	if !e.Since.IsZero() {
		parts = append(parts, "age "+e.age())
	}
	if e.Broken {
		parts = append(parts, "broken")
	}
	return strings.Join(parts, ", ")
}

// describeHolders names the first three.
func (s lockState) describeHolders() string {
	var who []string
	for _, e := range s.Holders[:min(len(s.Holders), 3)] {
		who = append(who, e.String())
	}
	if more := len(s.Holders) - len(who); more > 0 {
		who = append(who, fmt.Sprint("and ", more, " more"))
	}
	return strings.Join(who, "; ")
}

func (e entry) mode() string {
	if e.Mode == dlock.Permit {
		return fmt.Sprintf("permit/%d", e.Permits)
	}
	return string(e.Mode)
}

func (e entry) age() string {
	if e.Since.IsZero() {
		return "-"
	}
	return max(time.Since(e.Since), 0).Round(time.Second).String()
}

func (e entry) row(state string) []string {
	token := "-"
	if e.Token != 0 {
		token = strconv.FormatInt(e.Token, 10)
	}
	if e.Broken {
		state = "broken"
	}
	return []string{state, e.mode(), token, e.age(), e.owner()}
}

// connected is an action that needs a client.
func connected(fn func(cmd *cobra.Command, c *dlock.Client, args []string) error) func(*cobra.Command, []string) error {
	return action(func(cmd *cobra.Command, u target, args []string) error {
		c, err := connect(cmd.Context(), u)
		if err != nil {
			return err
		}
		defer c.Close()
		return fn(cmd, c, args)
	})
}

func jsonFlag(cmd *cobra.Command) *bool { return cmd.Flags().Bool("json", false, "print JSON") }

func newList() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ls [PREFIX]",
		Short: "List the locks that are held or waited for",
		Long:  "List the locks that are held or waited for, or those whose names start with PREFIX.",
		Example: `  dlock ls
  dlock ls account:
  dlock ls --json | jq -r '.[] | select(.waiters != []) | .name'`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeName,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = connected(func(cmd *cobra.Command, c *dlock.Client, args []string) error {
		prefix := strings.Join(args, "")
		states, err := inspectAll(cmd.Context(), c, prefix)
		switch {
		case err != nil:
			return err
		case len(states) > 0:
		case strings.Contains(prefix, "://"):
			say("no name starts with that; to choose a backend, use --url")
		case strings.ContainsAny(prefix, "*?"):
			say("no name starts with %s; a prefix is plain text, with no wildcards", plain(prefix))
		}
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), states)
		}
		rows := [][]string{{"NAME", "MODE", "HOLDERS", "WAITERS", "AGE", "HELD BY"}}
		for _, s := range states {
			first := slices.Concat(s.Holders, s.Waiters)[0]
			rows = append(rows, []string{s.Name, first.mode(), strconv.Itoa(len(s.Holders)), strconv.Itoa(len(s.Waiters)), first.age(), s.heldBy()})
		}
		return printTable(cmd.OutOrStdout(), rows)
	})
	return cmd
}

// sortedNames returns the names that it got, even with an error.
func sortedNames(ctx context.Context, c *dlock.Client, prefix string) (names []string, err error) {
	for name, failed := range c.Names(ctx) {
		if err = failed; err == nil && strings.HasPrefix(name, prefix) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names), err
}

func inspectAll(ctx context.Context, c *dlock.Client, prefix string) ([]lockState, error) {
	names, err := sortedNames(ctx, c, prefix)
	if err != nil {
		return nil, err
	}
	states := make([]lockState, len(names))
	calls, ctx := errgroup.WithContext(ctx)
	calls.SetLimit(inspectors)
	for i, name := range names {
		calls.Go(func() (err error) {
			states[i], err = inspect(ctx, c, name)
			return err
		})
	}
	err = calls.Wait()
	return slices.DeleteFunc(states, func(s lockState) bool { return len(s.Holders)+len(s.Waiters) == 0 }), err
}

func newShow() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "show NAME",
		Short: "Show who holds a lock, and who waits for it",
		Example: `  dlock show deploy
  dlock show --json deploy | jq -r '.holders[].host'`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeName,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = connected(func(cmd *cobra.Command, c *dlock.Client, args []string) error {
		state, err := inspect(cmd.Context(), c, args[0])
		if err != nil {
			return err
		}
		return state.print(cmd, *asJSON)
	})
	return cmd
}

func (s lockState) print(cmd *cobra.Command, asJSON bool) error {
	if asJSON {
		return printJSON(cmd.OutOrStdout(), s)
	}
	rows := [][]string{{"STATE", "MODE", "TOKEN", "AGE", "OWNER"}}
	for _, e := range s.Holders {
		rows = append(rows, e.row("holding"))
	}
	for _, e := range s.Waiters {
		rows = append(rows, e.row("waiting"))
	}
	if len(rows) == 1 {
		_, err := fmt.Fprintln(cmd.OutOrStdout(), "Nobody holds", plain(s.Name))
		return err
	}
	return printTable(cmd.OutOrStdout(), rows)
}

func completeName(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	const directive = cobra.ShellCompDirectiveNoFileComp
	u, err := findTarget(cmd)
	if err != nil || len(args) > 0 {
		return nil, directive
	}
	ctx, cancel := context.WithTimeout(context.Background(), completeTime)
	defer cancel()
	c, err := connect(ctx, u)
	if err != nil {
		return nil, directive
	}
	defer c.Close()
	names, _ := sortedNames(ctx, c, typed)
	// Anyone can name a lock, and bash expands what it is offered.
	return slices.DeleteFunc(names, func(name string) bool { return !shellWord.MatchString(name) }), directive
}

var shellWord = regexp.MustCompile(`^[\pL\pN_./:@+=,-]+$`)
