package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/dlock/dlock"
)

const forceRisk = `A holder that is still alive works on, beside the next one, until its next
renewal: up to a third of its TTL. Another library's may never notice.`

func newBreak() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "break NAME",
		Short: "Take a lock from its holders",
		Long: `Take a lock from its holders, and show who they were. Waiters keep their places.

Each holder is told at its next renewal, and has its grace period to stop before
the lock passes on. One that is dead or frozen expires. This is safe, and takes
up to a TTL.

--token breaks only the hold that "dlock show" gave that token for. Without it, a
holder that has just finished leaves the next one to be broken in its place.

--force deletes the holders at once, which risks two holders.
` + forceRisk,
		Example: `  dlock break deploy
  dlock break --token 1798229000123456 deploy
  dlock break --force deploy   # only if the holder is known to be dead`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeName,
	}
	asJSON := jsonFlag(cmd)
	force := cmd.Flags().Bool("force", false, "delete the holders without telling them first; risks two holders")
	var only token
	cmd.Flags().Var(&only, "token", "break only the hold that has this token")
	cmd.RunE = connected(func(cmd *cobra.Command, c *dlock.Client, args []string) error {
		ctx, name := cmd.Context(), args[0]
		state, err := inspect(ctx, c, name)
		state.Holders = slices.DeleteFunc(state.Holders, func(e entry) bool { return only != 0 && e.Token != int64(only) })
		switch {
		case err == nil && len(state.Holders) == 0 && only != 0 && !*asJSON:
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "Nobody holds %s with token %d\n", plain(name), only)
			return err
		case err != nil || len(state.Holders) == 0:
		case *force:
			say("a forced break risks two holders.\n%s", forceRisk)
			err = only.forceBreak(ctx, c, name)
		case slices.ContainsFunc(state.Holders, func(e entry) bool { return e.Foreign }):
			err = &failure{exitRefused, fmt.Errorf("another library holds %s and cannot be told to stop; see --force in 'dlock help break'", plain(name))}
		default:
			if isTerminal(os.Stderr) {
				say("waiting for %s to stop, or to expire", plain(state.heldBy()))
			}
			err = only.safeBreak(ctx, c, name)
		}
		if err != nil {
			return err
		}
		for i := range state.Holders {
			state.Holders[i].Broken = true
		}
		return state.print(cmd, *asJSON)
	})
	return cmd
}

// token is a flag that picks one hold. Zero, which cannot be typed, picks all.
type token int64

func (t token) safeBreak(ctx context.Context, c *dlock.Client, name string) error {
	if t == 0 {
		return c.Break(ctx, name)
	}
	return c.BreakToken(ctx, name, int64(t))
}

func (t token) forceBreak(ctx context.Context, c *dlock.Client, name string) error {
	if t == 0 {
		return c.ForceBreak(ctx, name)
	}
	return c.ForceBreakToken(ctx, name, int64(t))
}

func (t *token) Set(text string) error {
	n, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	if err != nil || n <= 0 {
		return errors.New("want a positive number, from the TOKEN column of 'dlock show'")
	}
	*t = token(n)
	return nil
}

func (t *token) String() string { return strconv.FormatInt(int64(*t), 10) }

func (*token) Type() string { return "TOKEN" }
